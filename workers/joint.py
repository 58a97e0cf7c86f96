"""Learners whose units are fitted apart but can only score together."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from labelfleet.workers.features import Matrix
from labelfleet.workers.targets import Schema
from labelfleet.workers.units import Learner, Model, TrainingData


class JointLearner(Learner):
    """A unit returns the models of its folds, and no held-out scores."""

    @abstractmethod
    def score_jointly(self, shared: Model, models: Sequence[Model], block: Matrix) -> Matrix:
        """(rows, outputs) float32 probabilities, dense or canonical CSR."""

    @abstractmethod
    def calibrate(
        self, shared: Model, folds: Sequence[Sequence[Model]], data: TrainingData
    ) -> tuple[Model, Matrix]:
        """The shared model, calibrated, and the held-out scores; from each unit's fold models."""

    @abstractmethod
    def cells_a_row(self, shared: Model) -> int:
        """The most scores that a row gets."""

    def score(self, model: Model, schema: Schema, embedded: Any, device: str) -> np.ndarray:
        raise TypeError(f"The units of {type(self).__name__} score only together.")


def calibrate_units(
    learner: JointLearner,
    shared: Model,
    folds: Sequence[Sequence[Model]],
    data: TrainingData,
    *,
    device: str,
) -> tuple[Model, Matrix]:
    """The task that runs after the units."""
    return learner.calibrate(shared, folds, data)
