"""A trained model: its members' scores, merged, and the rule that decides."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from labelfleet.orchestrator.methods.merging import merge_scores
from labelfleet.orchestrator.methods.plan import Merge
from labelfleet.orchestrator.pipeline.occurring import mostly_absent, of_all_labels
from labelfleet.orchestrator.pipeline.stacking import stacked_scores
from labelfleet.orchestrator.scoring.cells import dense
from labelfleet.orchestrator.scoring.classes import class_normalize
from labelfleet.orchestrator.scoring.decisions import Rule
from labelfleet.workers.features import Matrix
from labelfleet.workers.heads.names import NameScorer, unit_rows
from labelfleet.workers.joint import JointLearner
from labelfleet.workers.targets import Schema
from labelfleet.workers.units import Learner, Model, finite_scores

# The array of a shared model that lists the columns it reads, where it does not read them all.
USED_FEATURES = "used_features"


@dataclass(frozen=True)
class Member:
    """One method, fitted. A model has several when they are blended or stacked."""

    changes: dict[str, Any]  # to the run's recipe
    learner: Learner
    merge: Merge
    shared: Model
    columns: list[np.ndarray]  # each unit's targets
    models: list[Model]
    seconds: list[float]  # of each unit's task
    files: list[str]  # the names of the shared model and of each unit's, if they are stored
    weight: float = 1.0
    folds: list[list[Model]] = field(default_factory=list)  # a joint learner's, until calibrated
    source: int = 0  # its row of the stack

    @cached_property
    def learned(self) -> np.ndarray:
        """The targets that any unit holds."""
        return np.flatnonzero(np.bincount(np.concatenate(self.columns)))

    @cached_property
    def _places(self) -> list[np.ndarray]:
        return [np.searchsorted(self.learned, columns) for columns in self.columns]

    def cells_a_row(self, schema: Schema) -> int:
        own = len(self.learned) if schema.is_tags else schema.n_outputs
        if isinstance(self.learner, JointLearner) and self.learner.cells_a_row(self.shared) < own:
            return self.learner.cells_a_row(self.shared)
        return own if mostly_absent(own, schema) else schema.n_outputs

    def scores(self, block: Matrix, schema: Schema, device: str) -> Matrix:
        if USED_FEATURES in self.shared.arrays:
            block = block[:, self.shared.arrays[USED_FEATURES]]
            block = block.astype(np.float32) if block.dtype == np.float16 else block
        if isinstance(self.learner, JointLearner):
            scores = self.learner.score_jointly(self.shared, self.models, block)
        else:
            embedded = self.learner.embed(self.shared, block, device)
            units = (
                self.learner.score(model, schema.select(columns), embedded, device)
                for model, columns in zip(self.models, self.columns, strict=True)
            )
            units = (finite_scores(one, self.learner) for one in units)
            own = schema if len(self.learned) == len(schema.names) else schema.select(self.learned)
            scores = merge_scores(self.merge, own, self._places, units)
        return of_all_labels(scores, self.learned, schema)


@dataclass(frozen=True)
class HeldOut:
    """Scores of rows from models that had not seen them."""

    rows: np.ndarray
    scores: Matrix  # (rows, outputs)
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
    names: NameScorer | None = None
    stack: np.ndarray | None = None  # joins the scores of several sources; see `stacking`

    @property
    def cells_a_row(self) -> int:
        """The most scores that a block stores for a row."""
        most = max(member.cells_a_row(self.schema) for member in self.members)
        return self.schema.n_outputs if self.names else most

    def scores(self, block: Matrix, device: str = "cpu") -> Matrix:
        """(rows, outputs) float32 probabilities; sparse as `scoring.cells` describes."""
        sources: dict[int, Matrix] = {}
        for member in self.members:
            own = member.weight * member.scores(block, self.schema, device)
            earlier = sources.get(member.source)
            sources[member.source] = own if earlier is None else earlier + own
        scores = sources[0]
        if self.stack is not None:
            scores = stacked_scores(list(sources.values()), self.stack, self.schema)
        if self.names is None:
            return scores
        images = unit_rows(dense(block), self.names.start, len(self.names.vectors))
        return self.with_names(dense(scores), images)

    def with_names(self, scores: np.ndarray, images: np.ndarray) -> np.ndarray:
        assert self.names is not None
        scores = self.names.joined(scores, images)
        return scores if self.schema.is_tags else class_normalize(scores, self.schema)

    def without_held_out(self) -> "Fitted":
        return replace(self, held_out=None)

    def decide(self, scores: Matrix, top_k: int | None = None) -> Matrix:
        """(rows, outputs) bool, sparse if `scores` is."""
        return self.rule.decide(scores, self.schema, top_k)
