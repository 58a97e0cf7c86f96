"""A finished sweep, and its trials as a table."""

import csv
import io
import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from labelfleet.orchestrator.data.cells import safe_cell
from labelfleet.orchestrator.runs.run import StoredRun


@dataclass
class Trial:
    number: int
    point: dict[str, Any]  # as it was drawn; empty for the `default` recipe
    changes: dict[str, Any]  # the part of it that has an effect
    status: Literal["running", "finished", "stopped", "failed"] = "running"
    score: float | None = None  # on the tuning rows, which rank the trials
    reported: float | None = None  # on the rows that choose nothing; only if it finished
    curve: list[float] = field(default_factory=list)  # the score after each reported epoch
    seconds: float = 0.0
    process: int | None = None
    error: str = ""

    @property
    def state(self) -> str:
        return f"stopped at epoch {len(self.curve)}" if self.status == "stopped" else self.status

    @property
    def name(self) -> str:
        pairs = (f"{key}={shown(value)}" for key, value in self.changes.items())
        return " ".join(pairs) if self.point else "the default recipe"


def shown(value: Any) -> str:
    """As `--set` would take it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Leaderboard:
    metric: str
    axes: dict[str, Any]  # the swept keys, each with its list of values or its range
    trials: list[Trial]  # best first

    @property
    def failures(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status == "failed"]

    def table(self) -> tuple[list[str], list[list[str]]]:
        """Headers and rows. The first `len(headers) - 3` columns describe, the rest measure."""
        named = ["recipe"] * any(not trial.point for trial in self.trials)
        figures = [f"tuning_{self.metric}", f"reported_{self.metric}", "seconds"]
        rows = [
            [
                str(rank),
                *(["" if trial.point else "default"] * len(named)),
                *(shown(trial.changes.get(key, "")) for key in self.axes),
                trial.state,
                *("" if one is None else f"{one:.4f}" for one in (trial.score, trial.reported)),
                f"{trial.seconds:.1f}",
            ]
            for rank, trial in enumerate(self.trials, 1)
        ]
        return ["rank", *named, *self.axes, "status", *figures], rows

    def to_csv(self) -> str:
        headers, rows = self.table()
        errors = ["error", *(trial.error for trial in self.trials)]
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            map(safe_cell, [*row, error])
            for row, error in zip([headers, *rows], errors, strict=True)
        )
        return text.getvalue()


@dataclass(frozen=True)
class Sweep:
    folder: str
    leaderboard: Leaderboard
    best: StoredRun
    tuning_rows: int
    seconds: float

    def to_json(self) -> dict[str, Any]:
        board = self.leaderboard
        return {
            "run": self.best.folder,
            "optimize": board.metric,
            "best": board.trials[0].changes,
            **self.best.metrics,
            "tuning_rows": self.tuning_rows,
            "reported_rows": self.best.summary["reported_rows"],
            "seconds": self.seconds,
            "trials": [asdict(trial) for trial in board.trials],
        }
