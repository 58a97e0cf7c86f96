"""The unit of parallel work, and what every method implements to be run as units."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from labelfleet.workers.errors import UserError
from labelfleet.workers.features import Features, Matrix
from labelfleet.workers.targets import Schema, Targets

SCORING_ROWS = 1024


@dataclass(frozen=True)
class Unit:
    """One label cluster, chain or super-class."""

    index: int
    columns: np.ndarray  # its targets, in the order in which it scores them
    seed: int
    rows: np.ndarray | None = None  # the only rows it may learn from; None for all
    feature_columns: np.ndarray | None = None  # the only features it may read; None for all


@dataclass(frozen=True)
class Split:
    """What each row is for. All arrays are (rows,)."""

    trainable: np.ndarray  # False for the rows of --valid
    group: np.ndarray  # rows with one number are held out together
    fold: np.ndarray  # the fold that holds the row out, or -1
    scored: np.ndarray  # held-out rows whose scores come back: a bounded number
    reported: np.ndarray  # scored rows that choose nothing, and give the reported figures
    refit: bool  # after the folds, learn once more from all trainable rows

    @classmethod
    def without_validation(cls, rows: int) -> "Split":
        none = np.zeros(rows, bool)
        return cls(~none, np.arange(rows), np.full(rows, -1), none, none, refit=True)

    @property
    def tuning(self) -> np.ndarray:
        """Scored rows that may choose epochs, calibration, thresholds and winners."""
        return self.scored & ~self.reported

    def take(self, rows: np.ndarray) -> "Split":
        arrays = (self.trainable, self.group, self.fold, self.scored, self.reported)
        trainable, group, fold, scored, reported = (array[rows] for array in arrays)
        return Split(trainable, group, fold, scored, reported, self.refit)


@dataclass(frozen=True)
class TrainingData:
    features: Features
    targets: Targets
    split: Split


@dataclass
class Model:
    """Learned state, in forms that a run folder can hold without pickle."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)  # JSON; "warnings" reach the user
    estimators: list[Any] = field(default_factory=list)  # third-party models


@dataclass
class Shared:
    """What a method's units have in common, computed once."""

    model: Model = field(default_factory=Model)  # stored in the run, and used for scoring
    scratch: dict[str, Any] = field(default_factory=dict)  # only for fitting


@dataclass
class UnitResult:
    model: Model
    held_out: np.ndarray  # (scored rows, the unit's outputs) float32, from models blind to them
    seconds: float = 0.0
    # Each fold's model, where units can only score together; `held_out` is then empty.
    folds: list[Model] = field(default_factory=list)


@dataclass(frozen=True)
class Job:
    """One unit with all that fitting it needs."""

    unit: Unit
    data: TrainingData
    shared: Shared
    device: str

    def rows(self, allowed: np.ndarray) -> np.ndarray:
        """The rows of the mask `allowed` that this unit may learn from."""
        rows = np.flatnonzero(allowed & self.data.split.trainable)
        return rows if self.unit.rows is None else np.intersect1d(rows, self.unit.rows)


class Runner(Protocol):
    """The part of an engine that a preparation needs to spread itself over the nodes."""

    def machines(self, gpu: bool) -> int: ...

    def keep(
        self, function: Callable[..., Any], calls: Iterable[tuple[Any, ...]], count: int, gpu: bool
    ) -> Iterator[Any]: ...


# `Learner.fit` for several units: (rows, watch, each unit's earlier models) -> each unit's model
PackFit = Callable[[np.ndarray, np.ndarray, Sequence[Sequence[Model]]], list[Model]]


class Learner(ABC):
    """A way to fit and score units. Subclasses are frozen dataclasses of plain settings."""

    @property
    def prepares(self) -> bool:
        """Whether `prepare` does anything, and so needs a task."""
        return False

    @property
    def uses_gpu(self) -> bool:
        return True

    def prepare(self, data: TrainingData, seed: int, device: str) -> Shared:
        return Shared()

    def prepare_in_tasks(self, runner: Runner, data: TrainingData, handle: Any, seed: int) -> Any:
        """A handle of what `prepare` gives. Tasks get `handle` for `data`.

        This runs in the driver, so it must not read the features.
        """
        [shared] = runner.keep(prepare_units, [(self, handle, seed)], 1, self.uses_gpu)
        return shared

    def fit(self, job: Job, rows: np.ndarray, watch: np.ndarray, earlier: Sequence[Model]) -> Model:
        """Learn from `rows`. A learner that overrides `fit_and_validate` can do without it.

        `watch` holds rows that may decide when to stop. It is empty for the final fit on all
        rows, which can take its settings from `earlier`, the models of the folds.
        """
        raise NotImplementedError(f"{type(self).__name__} must define fit or fit_and_validate.")

    def embed(self, shared: Model, block: Matrix, device: str) -> Any:
        """The part of scoring a block of features that all units have in common."""
        return block

    @abstractmethod
    def score(self, model: Model, schema: Schema, embedded: Any, device: str) -> np.ndarray:
        """(rows, outputs) float32 probabilities; `schema` holds the unit's targets, in order."""

    def fit_and_validate(self, job: Job) -> UnitResult:
        """Fit a model for each fold and score the rows it left out; then refit, if asked."""
        return self.cross_fit(
            [job], lambda rows, watch, earlier: [self.fit(job, rows, watch, earlier[0])]
        )[0]

    def fit_and_validate_pack(self, jobs: Sequence[Job]) -> list[UnitResult]:
        """The units of one task, in turn; a learner may batch them, to the same effect."""
        return [self.fit_and_validate(job) for job in jobs]

    def cross_fit(self, jobs: Sequence[Job], fit: PackFit) -> list[UnitResult]:
        """The folds and the refit of units that learn from the same rows."""
        first, split = jobs[0], jobs[0].data.split
        schemas = [job.data.targets.schema.select(job.unit.columns) for job in jobs]
        scored = np.flatnonzero(split.scored)
        held_out = [np.zeros((len(scored), schema.n_outputs), np.float32) for schema in schemas]
        earlier: list[tuple[Model, ...]] = [() for _ in jobs]
        for fold in range(split.fold.max() + 1):
            out = split.fold == fold
            models = fit(first.rows(~out), np.flatnonzero(out & split.tuning), [()] * len(jobs))
            for rows, block in first.data.features.blocks(scored[out[scored]], SCORING_ROWS):
                embedded = self.embed(first.shared.model, block, first.device)
                places = np.searchsorted(scored, rows)
                for scores, model, schema in zip(held_out, models, schemas, strict=True):
                    scores[places] = self.score(model, schema, embedded, first.device)
            earlier = [(*own, model) for own, model in zip(earlier, models, strict=True)]
        if split.refit:
            models = fit(first.rows(split.trainable), scored[:0], earlier)
        return list(map(UnitResult, models, held_out))


def finite_scores(scores: np.ndarray, learner: Learner) -> np.ndarray:
    """`scores`, checked before a merge or a threshold can make them look like answers."""
    if not np.isfinite(scores).all():
        raise UserError(
            f"The model ({type(learner).__name__}) gave scores that are NaN or infinite. "
            "Change its settings, such as base.params or head.learning_rate, or choose another."
        )
    return scores


def prepare_units(learner: Learner, data: TrainingData, seed: int, *, device: str) -> Shared:
    """The task that runs before the units."""
    return learner.prepare(data, seed, device)


def fit_units(
    learner: Learner, units: Sequence[Unit], data: TrainingData, shared: Shared, *, device: str
) -> list[UnitResult]:
    """The task of one unit, or of a pack of them."""
    start = time.perf_counter()
    results = learner.fit_and_validate_pack([Job(unit, data, shared, device) for unit in units])
    for result in results:
        finite_scores(result.held_out, learner)
        result.seconds = (time.perf_counter() - start) / len(units)
    return results


def fit_unit(
    learner: Learner, unit: Unit, data: TrainingData, shared: Shared, *, device: str
) -> UnitResult:
    return fit_units(learner, [unit], data, shared, device=device)[0]


def deal_folds(groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """(rows,) random folds that keep each group together."""
    numbers = np.unique(groups, return_inverse=True)[1]
    return np.random.default_rng(seed).permutation(numbers.max() + 1)[numbers] % count
