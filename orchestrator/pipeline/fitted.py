"""A trained model: its members' scores, merged, and the rule that decides."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from labelfleet.orchestrator.methods.merging import merge_scores
from labelfleet.orchestrator.methods.plan import Merge
from labelfleet.orchestrator.scoring.decisions import Rule
from labelfleet.workers.features import Matrix
from labelfleet.workers.targets import Schema
from labelfleet.workers.units import Learner, Model


@dataclass(frozen=True)
class Member:
    """One method, fitted. A model has two only when they are blended."""

    changes: dict[str, Any]  # to the run's recipe
    learner: Learner
    merge: Merge
    shared: Model
    columns: list[np.ndarray]  # each unit's targets
    models: list[Model]
    seconds: list[float]  # of each unit's task
    files: list[str]  # the names of the shared model and of each unit's, if they are stored
    weight: float = 1.0

    def scores(self, block: Matrix, schema: Schema, device: str) -> np.ndarray:
        embedded = self.learner.embed(self.shared, block, device)
        units = (
            self.learner.score(model, schema.select(columns), embedded, device)
            for model, columns in zip(self.models, self.columns, strict=True)
        )
        return merge_scores(self.merge, schema, self.columns, units)


@dataclass(frozen=True)
class HeldOut:
    """Scores of rows from models that had not seen them."""

    rows: np.ndarray
    scores: np.ndarray  # (rows, outputs)
    reported: np.ndarray  # (rows,) True where the row chose nothing


@dataclass(frozen=True)
class Fitted:
    schema: Schema
    members: list[Member]
    rule: Rule
    counts: np.ndarray  # (outputs,) in the training rows
    training_rows: int
    held_out: HeldOut | None = None  # not kept in a run folder
    tried: list[dict[str, Any]] = field(default_factory=list)  # candidates, with their figures

    def scores(self, block: Matrix, device: str = "cpu") -> np.ndarray:
        """(rows, outputs) float32 probabilities."""
        parts = [one.weight * one.scores(block, self.schema, device) for one in self.members]
        return sum(parts[1:], parts[0])

    def without_held_out(self) -> "Fitted":
        return replace(self, held_out=None)

    def decide(self, scores: np.ndarray, top_k: int | None = None) -> np.ndarray:
        """(rows, outputs) bool."""
        return self.rule.decide(scores, self.schema, top_k)
