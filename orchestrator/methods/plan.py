"""What every method provides, and the plan that it hands to the dispatcher."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.workers.targets import Targets
from labelfleet.workers.units import Learner, TrainingData, Unit

Merge = Literal["indicator", "average", "majority", "vote", "joint"]
# Enough out-of-fold rows for steady thresholds. Each further fold would cost one more fit.
OUT_OF_FOLD_ROWS = 2000


@dataclass(frozen=True)
class Plan:
    learner: Learner
    units: list[Unit]
    merge: Merge
    pack: int = 1  # units in one task


class Method(ABC):
    """One way to learn, with the settings of a recipe. `table.py` lists them all."""

    has_clusters = False  # its heads tune themselves on held-out rows, so it always needs some
    has_epochs = False

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def learner(self, estimator: Any = None) -> Learner:
        """`estimator` takes the place of the recipe's base model."""

    @abstractmethod
    def plan(self, data: TrainingData, learner: Learner) -> Plan: ...

    def plan_on(self, engine: Engine, handle: Any, data: TrainingData, learner: Learner) -> Plan:
        """For a method whose planning reads the features. `handle` is the engine's, of `data`."""
        return self.plan(data, learner)

    @abstractmethod
    def seconds(self, targets: Targets, width: int) -> float:
        """Roughly, the core-seconds of one fit to rows of `width` features that are not zero."""

    def check_memory(self, targets: Targets, width: int) -> None:  # noqa: B027
        """Refuse a model that the driver, which gathers every unit's weights, could not hold."""

    def cells_a_row(self, targets: Targets) -> int:
        """About how many scores a row gets."""
        return targets.schema.n_outputs

    def held_out_rows(self, rows: int) -> int:
        """How many held-out scores it can afford; 0 stands for one fold."""
        return OUT_OF_FOLD_ROWS


def unit_seed(seed: int, index: int) -> int:
    """Seeds come from the unit, never from timing, so that engines and retries agree."""
    return int(np.random.SeedSequence([seed, index]).generate_state(1)[0] >> 1)
