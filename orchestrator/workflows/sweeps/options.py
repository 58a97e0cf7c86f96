"""The options of `sweep`. Light to import: the command builds its flags from it."""

import importlib.util
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from labelfleet.orchestrator.config.options import described
from labelfleet.orchestrator.workflows.options import Location
from labelfleet.workers.errors import UserError

SEARCHES = ("grid", "random", "optuna")
MOST_TRIALS = 1000


@dataclass(frozen=True)
class SearchOptions:
    space: Location | Mapping[str, Any] | None = described(
        "Recipe keys with values; default: window and loss.", "FILE", type=str
    )
    search: str | None = described("Default: a grid, or random for ranges.", "grid|random|optuna")
    trials: int | None = described("Default: the whole grid, or 20.", "N")
    time_budget: float | None = described("Start no trial after so long.", "SECONDS")
    early_stopping: bool = described(
        "Stop weak neural trials after a few epochs.",
        default=True,
        flag="--early-stopping/--no-early-stopping",
    )
    track: str | None = described("Log each trial's scores there.", "tensorboard|mlflow")

    def __post_init__(self) -> None:
        if self.search not in (None, *SEARCHES):
            raise UserError(f"--search must be grid, random or optuna, not {self.search}.")
        if self.track not in (None, "tensorboard", "mlflow"):
            raise UserError(f"--track must be tensorboard or mlflow, not {self.track}.")
        for flag, extra in (("--search", self.search), ("--track", self.track)):
            if extra in ("optuna", "mlflow") and not importlib.util.find_spec(extra):
                raise UserError(f"{flag} {extra} needs: pip install 'labelfleet[{extra}]'.")
        if self.trials is not None and not 1 <= self.trials <= MOST_TRIALS:
            raise UserError(f"--trials must lie from 1 to {MOST_TRIALS:,}, not {self.trials}.")
        if self.time_budget is not None and not 0 < self.time_budget < math.inf:
            raise UserError(f"--time-budget must be above 0 seconds, not {self.time_budget}.")
