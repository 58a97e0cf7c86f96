"""The linear head as a learner. Numba is imported only when it fits or scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from labelfleet.workers.features import Matrix
from labelfleet.workers.heads.linear import calibration
from labelfleet.workers.heads.linear.scaling import fit_scaling, scale, scale_all, squared_lengths
from labelfleet.workers.joint import JointLearner
from labelfleet.workers.targets import Targets, at
from labelfleet.workers.units import Job, Model, Shared, TrainingData, UnitResult


@dataclass(frozen=True)
class LinearHead(JointLearner):
    cost: float | None = None  # None: chosen on held-out rows
    beam: int = 10  # clusters that the router picks for a row
    depth: int = 0  # the highest scores that a row keeps; 0 for all, in a dense block
    cluster_labels: int = 0  # in each of the router's clusters; 0 for no router

    @property
    def prepares(self) -> bool:
        return True

    @property
    def uses_gpu(self) -> bool:
        return False

    def prepare(self, data: TrainingData, seed: int, device: str) -> Shared:
        from labelfleet.workers.heads.linear.selection import choose_settings

        targets, split = data.targets, data.split
        arrays = fit_scaling(data.features, np.flatnonzero(split.trainable), seed)
        x, positives = scale_all(arrays, data.features), sparse.csr_array(targets.positives.T)
        scratch = {
            "x": x,
            "squared_lengths": squared_lengths(x),
            "positives": positives,
            "blanks": sparse.csr_array(targets.unknown.T)[targets.schema.owners],
            "signatures": x @ np.random.default_rng(seed).random(x.shape[1], np.float32),
        }
        arrays |= {"terms": _terms(targets, split.trainable), "curve": calibration.UNINFORMED}
        if not targets.schema.is_tags:
            arrays["widths"] = targets.schema.widths
        cost, smallest = choose_settings(scratch, split, self.cost, seed)
        info = {"cost": cost, "smallest_weight": smallest, "seed": seed, "depth": self.depth}
        return Shared(Model(arrays, info), scratch)

    def fit_and_validate(self, job: Job) -> UnitResult:
        from labelfleet.workers.heads.linear.units import fit_unit

        *folds, final = fit_unit(job, self.cluster_labels)
        folds += [] if job.data.split.refit else [final]
        return UnitResult(final, np.zeros((0, 0), np.float32), folds=folds)

    def cells_a_row(self, shared: Model) -> int:
        return int(shared.info["depth"] or shared.arrays["terms"].shape[1])

    def score_jointly(self, shared: Model, models: Sequence[Model], block: Matrix) -> Matrix:
        return _scores(shared, *self._margins(shared, models, block))

    def calibrate(
        self, shared: Model, folds: Sequence[Sequence[Model]], data: TrainingData
    ) -> tuple[Model, Matrix]:
        split, scored = data.split, np.flatnonzero(data.split.scored)
        shape = (len(scored), self.cells_a_row(shared))
        margins, outputs = np.zeros(shape, np.float32), np.zeros(shape, np.int32)
        for fold, models in enumerate(zip(*folds, strict=True)):
            if (own := split.fold[scored] == fold).any():
                block = data.features.take(scored[own])
                margins[own], outputs[own] = self._margins(shared, models, block)
        # A row's own tags must not count towards their frequency. Across several folds, leaving
        # them out would instead shift each fold's scores against its labels.
        terms = shared.arrays["terms"]
        if split.fold.max() == 0:
            terms = _terms(data.targets, split.trainable & (split.fold < 0))
        rows, places = np.nonzero((outputs >= 0) & split.tuning[scored, None])
        labels, truth = outputs[rows, places], data.targets.take(scored)
        known = ~at(truth.unknown, rows, truth.schema.owners[labels])
        rows, places, labels = rows[known], places[known], labels[known]
        cells = (margins[rows, places], at(truth.positives, rows, labels), terms[:, labels])
        curve = calibration.fit_curve(*cells, shared.info["seed"])
        shared = replace(shared, arrays=shared.arrays | {"curve": curve})
        held_out = replace(shared, arrays=shared.arrays | {"terms": terms})
        return shared, _scores(held_out, margins, outputs)

    def _margins(
        self, shared: Model, models: Sequence[Model], block: Matrix
    ) -> tuple[np.ndarray, np.ndarray]:
        from labelfleet.workers.heads.linear.index import best_margins
        from labelfleet.workers.heads.linear.routing import route

        x, indexes = scale(shared.arrays, block), [model.arrays for model in models]
        return best_margins(indexes, x, self.cells_a_row(shared), route(indexes, x, self.beam))


def group_labels(data: TrainingData, count: int, seed: int, *, device: str) -> list[np.ndarray]:
    """The task that gives each unit of a routed head its labels, by their rows' features."""
    from labelfleet.workers.heads.linear.clustering import equal_clusters, label_profiles

    features, split = data.features, data.split
    x = scale_all(fit_scaling(features, np.flatnonzero(split.trainable), seed), features)
    positives = sparse.csr_array(data.targets.positives.T)
    profiles = label_profiles(x, positives, split, seed)
    return equal_clusters(profiles, count, np.random.default_rng(seed))


def _scores(shared: Model, margins: np.ndarray, outputs: np.ndarray) -> Matrix:
    curve, terms = shared.arrays["curve"], shared.arrays["terms"]
    if shared.info["depth"]:
        starts = np.append(0, np.cumsum((scored := outputs >= 0).sum(1))).astype(np.int32)
        values = calibration.probabilities(curve, terms[:, outputs[scored]], margins[scored])
        scores = sparse.csr_array((values, outputs[scored], starts), (len(margins), terms.shape[1]))
        return scores.tocsc().tocsr()  # sorts each row, in a third of the time of `sort_indices`
    values = calibration.probabilities(curve, terms, margins)
    if (widths := shared.arrays.get("widths")) is None:
        return values
    values = np.maximum(values, np.float32(1e-30))
    return values / np.repeat(np.add.reduceat(values, np.cumsum(widths) - widths, 1), widths, 1)


def _terms(targets: Targets, rows: np.ndarray) -> np.ndarray:
    own = targets.take(np.flatnonzero(rows))
    blanks = np.bincount(own.unknown.indices, minlength=len(own.schema.names))
    return calibration.frequency_terms(own.counts(), len(own) - blanks[own.schema.owners], len(own))
