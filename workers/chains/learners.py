"""Units made of base models: a chain, independent targets, or a powerset of a few targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from labelfleet.workers.chains import classifiers, decoding, logistic
from labelfleet.workers.chains.links import Base, ChainData, LinkScorer, LinkTargets, favour
from labelfleet.workers.chains.priors import with_common_priors
from labelfleet.workers.features import Features, Matrix
from labelfleet.workers.tables.scaling import fit_extremes, sample_rows, scale_columns
from labelfleet.workers.targets import UNKNOWN, Schema, Targets
from labelfleet.workers.units import Job, Learner, Model, Shared, TrainingData, UnitResult

IMAGE_ROW_LENGTH = 8.0  # of a scaled image vector; it sets what C means for images


@dataclass(frozen=True, kw_only=True)
class BaseLearner(Learner):
    """Scoring reads only the stored model, never `base`."""

    base: Base
    scale: bool | None = False  # bring features to one scale; None: only those of images
    warm: bool = False  # prepare a start for the units
    firm: bool = False  # keep a joint decision clear of the threshold

    @property
    def prepares(self) -> bool:
        return True

    @property
    def uses_gpu(self) -> bool:
        return self.base.uses_gpu

    def prepare(self, data: TrainingData, seed: int, device: str) -> Shared:
        scaling, rows = Model(), np.flatnonzero(data.split.trainable)
        if bool(data.features.parts) if self.scale is None else self.scale:
            from labelfleet.workers.heads.scaling import fit_scaling

            scaling.arrays = fit_scaling(data.features, rows, seed)
        elif not data.features.parts:
            scaling.arrays = fit_extremes(sample_rows(data.features, rows, seed))
        read = self._reader(data.features, scaling, None)
        return Shared(scaling, self.base.prepare(data, read, self.warm, device))

    def fit_and_validate(self, job: Job) -> UnitResult:
        result = super().fit_and_validate(job)
        return replace(result, held_out=with_common_priors(result.held_out, job))

    def embed(self, shared: Model, block: Matrix, device: str) -> Matrix:
        if "factor" not in shared.arrays:
            return block.astype(np.float32) if block.dtype == np.float16 else block
        if "centre" not in shared.arrays:
            return scale_columns(shared.arrays, block)
        from labelfleet.workers.heads.scaling import scale

        length = IMAGE_ROW_LENGTH if len(shared.arrays["parts"]) else block.shape[1] ** 0.5
        return scale(shared.arrays, block, "cpu").numpy() * np.float32(length)

    def _reader(
        self, features: Features, scaling: Model, columns: np.ndarray | None
    ) -> Callable[[np.ndarray], Matrix]:
        def read(rows: np.ndarray) -> Matrix:
            block = self.embed(scaling, features.take(rows), "cpu")
            return block if columns is None else block[:, columns]

        return read

    def _chain_data(self, job: Job, rows: np.ndarray, targets: Targets) -> ChainData:
        read = self._reader(job.data.features, job.shared.model, job.unit.feature_columns)
        return ChainData(job, rows, read, LinkTargets(targets))


@dataclass(frozen=True, kw_only=True)
class ChainLearner(BaseLearner):
    """One link for each of the unit's targets, in the unit's order."""

    inputs: str = "true_labels"  # or predictions, out_of_fold; "none" is binary relevance
    folds: int = 3
    beam: int = 1

    def fit(self, job: Job, rows: np.ndarray, watch: np.ndarray, earlier: Sequence[Model]) -> Model:
        chain = self._chain_data(job, rows, job.data.targets.take(rows).select(job.unit.columns))
        start = earlier[-1] if earlier else None
        chain = replace(chain, feed=self.inputs, folds=self.folds, earlier=start)
        model = self.base.trainer(chain).train()
        if job.unit.feature_columns is not None:
            model.arrays["feature_columns"] = job.unit.feature_columns
        return model

    def score(self, model: Model, schema: Schema, embedded: Matrix, device: str) -> np.ndarray:
        if "feature_columns" in model.arrays:
            embedded = embedded[:, model.arrays["feature_columns"]]
        scorer, rows = _scorer(model, schema, embedded, device), embedded.shape[0]
        if self.inputs == "none":
            scores = decoding.independent(scorer, schema, rows)
        elif self.beam == 1:
            scores = decoding.greedy(scorer, schema, rows)
        else:
            scores = decoding.beam_search(scorer, schema, rows, self.beam, self.firm)
        return scores.astype(np.float32, copy=False)


@dataclass(frozen=True, kw_only=True)
class PowersetLearner(BaseLearner):
    """One classifier, whose classes are the combinations seen of the unit's targets.

    A row with a blank among them has no combination, and is left out.
    """

    def fit(self, job: Job, rows: np.ndarray, watch: np.ndarray, earlier: Sequence[Model]) -> Model:
        targets = job.data.targets.take(rows).select(job.unit.columns)
        seen, codes = combinations(targets)
        schema = _combined(len(seen))
        chain = self._chain_data(job, rows, Targets.from_codes(schema, codes[:, None]))
        model = self.base.trainer(chain).train()
        model.arrays["combinations"] = seen
        return model

    def score(self, model: Model, schema: Schema, embedded: Matrix, device: str) -> np.ndarray:
        """Each target's marginal probabilities, made to favour the likeliest combination."""
        seen = model.arrays["combinations"]
        combined = _combined(len(seen))
        scorer = _scorer(model, combined, embedded, device)
        joint = decoding.independent(scorer, combined, embedded.shape[0])
        best = seen[joint.argmax(axis=1)]
        marginals = np.minimum(joint @ Targets.from_codes(schema, seen).positives, 1)
        pieces = np.split(marginals, schema.offsets[1:-1], axis=1)
        return np.hstack(
            [favour(own, best[:, t], schema.is_tags, self.firm) for t, own in enumerate(pieces)],
            dtype=np.float32,
        )


def combinations(targets: Targets) -> tuple[np.ndarray, np.ndarray]:
    """The distinct complete rows as (combinations, targets) codes, and `number_rows`."""
    firsts, numbers = number_rows(targets)
    if len(firsts) == 0:
        return np.zeros((1, len(targets.schema.names)), np.int32), numbers
    return targets.take(firsts).codes(), numbers


def number_rows(targets: Targets) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each combination, and each row's combination: UNKNOWN with a blank."""
    starts, outputs = targets.positives.indptr, targets.positives.indices
    complete = np.flatnonzero(np.diff(targets.unknown.indptr) == 0)
    known: dict[bytes, int] = {}
    numbers = np.full(len(targets), UNKNOWN)
    numbers[complete] = [
        known.setdefault(outputs[starts[row] : starts[row + 1]].tobytes(), len(known))
        for row in complete
    ]
    return complete[np.unique(numbers[complete], return_index=True)[1]], numbers


def _combined(count: int) -> Schema:
    return Schema(("combination",), (tuple(map(str, range(count))),))


def _scorer(model: Model, schema: Schema, block: Matrix, device: str) -> LinkScorer:
    if "links" in model.info:
        return classifiers.scorer(model, schema, block, device)
    return logistic.scorer(model, schema, block)
