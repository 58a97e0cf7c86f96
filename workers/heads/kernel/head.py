"""The kernel head as a learner: one task factorizes, and each cluster's task solves its labels."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import sparse
from torch import Tensor

from labelfleet.workers.features import Matrix
from labelfleet.workers.heads.kernel import calibration
from labelfleet.workers.heads.kernel.selection import choose_settings
from labelfleet.workers.heads.kernel.space import fit_space, kernel, with_landmarks
from labelfleet.workers.heads.kernel.systems import ExactSystem, LandmarkSystem
from labelfleet.workers.heads.scaling import tensor
from labelfleet.workers.targets import Schema, Targets
from labelfleet.workers.units import Job, Learner, Model, Shared, TrainingData, UnitResult

CALIBRATED_OUTPUTS = 512
LINEAR_RIDGE = 2.0  # for rows of unit length
# A linear model of fewer features has too few weights, and a small kernel is quick enough.
WIDE_FROM, SMALL_KERNEL = 1024, 2048
# Cells of the largest matrices that grow with the rows: coefficients, and rows kept whole.
MOST_COEFFICIENTS = 2**27
MOST_KEPT_CELLS = 2**28


@dataclass(frozen=True)
class KernelHead(Learner):
    landmarks: int = 8192
    gamma: float | None = None
    ridge: float | None = None
    # Plain ridge regression, for a sparse table no wider than `landmarks`.
    linear: bool | Literal["wide"] = False

    @property
    def prepares(self) -> bool:
        return True

    def prepare(self, data: TrainingData, seed: int, device: str) -> Shared:
        width, is_sparse = data.features.row_shape[0], sparse.issparse(data.features.shard(0))
        if self.linear == "wide" and is_sparse and width < WIDE_FROM:
            settings = (min(self.landmarks, SMALL_KERNEL), self.gamma or 1.0, self.ridge or 1.0)
            return KernelHead(*settings).prepare(data, seed, device)
        rows, system = np.flatnonzero(data.split.trainable), None
        space = fit_space(data.features, rows, seed, device)
        if self.linear and is_sparse and width <= self.landmarks:
            gamma, ridge = 0.0, self.ridge or LINEAR_RIDGE
            landmarks = None
        else:
            fixed = (self.gamma, self.ridge)
            gamma, ridge = choose_settings(data, space, fixed, self.landmarks, seed, device)
            exact = self._is_exact(data.targets.take(rows))
            landmarks = ExactSystem.order(data.split) if exact else self._landmarks(data, seed)
            space = with_landmarks(space, data.features.take(landmarks), device)
            system = ExactSystem.build(data, space, gamma, ridge, device) if exact else None
        info = {"gamma": gamma, "ridge": ridge, "exact": system is not None}
        solver = system or LandmarkSystem.build(data, space, landmarks, gamma, ridge, device)
        space["curve"] = _fit_curve(solver, data, seed, device)
        return Shared(Model(space, info), {"system": solver})

    def _landmarks(self, data: TrainingData, seed: int) -> np.ndarray:
        affordable = MOST_KEPT_CELLS // max(1, len(LandmarkSystem.rows_to_keep(data)))
        rows = np.random.default_rng(seed).permutation(np.flatnonzero(data.split.trainable))
        # A new row is never a landmark, so a held-out one should not be either.
        rows = rows[np.argsort(data.split.fold[rows] >= 0, kind="stable")]
        return np.sort(rows[: min(self.landmarks, max(256, affordable))])

    def _is_exact(self, targets: Targets) -> bool:
        # Up to twice the landmarks, the exact solution is also the cheaper one.
        most = np.clip(
            MOST_COEFFICIENTS // targets.schema.n_outputs, self.landmarks, 2 * self.landmarks
        )
        return len(targets) <= most and not targets.unknown.nnz

    def fit_and_validate(self, job: Job) -> UnitResult:
        columns = job.unit.columns
        coefficients, values = job.shared.scratch["system"].solve(job.data, columns, job.device)
        arrays = {
            "coefficients": np.ascontiguousarray(coefficients.cpu().numpy()),
            "terms": _frequency_terms(job.data, columns),
            "curve": job.shared.model.arrays["curve"],
        }
        return UnitResult(Model(arrays), _calibrated(arrays, values))

    def embed(self, shared: Model, block: Matrix, device: str) -> Tensor:
        return kernel(shared.arrays, shared.info["gamma"], block, device)

    def score(self, model: Model, schema: Schema, embedded: Tensor, device: str) -> np.ndarray:
        return _calibrated(model.arrays, embedded @ tensor(model.arrays["coefficients"], device))


def _calibrated(arrays: dict[str, np.ndarray], values: Tensor) -> np.ndarray:
    terms = tensor(arrays["terms"], str(values.device))
    return calibration.probabilities(arrays["curve"], terms, values).cpu().numpy()


def _frequency_terms(data: TrainingData, columns: np.ndarray) -> np.ndarray:
    targets = data.targets.select(columns).take(np.flatnonzero(data.split.trainable))
    blanks = np.bincount(targets.unknown.indices, minlength=len(columns))
    known_rows = (len(targets) - blanks)[targets.schema.owners]
    return calibration.frequency_terms(targets.counts(), known_rows, len(targets))


def _fit_curve(
    system: ExactSystem | LandmarkSystem, data: TrainingData, seed: int, device: str
) -> np.ndarray:
    """From a sample of all labels, so that scores do not depend on the partition."""
    schema, split = data.targets.schema, data.split
    counts = np.add.reduceat(data.targets.counts(), schema.offsets[:-1])
    draws = np.random.default_rng(seed).exponential(size=len(counts))
    order = np.argsort(draws / np.sqrt(counts + 1))  # or a long tail would crowd out common labels
    taken = np.searchsorted(np.cumsum(schema.widths[order]), CALIBRATED_OUTPUTS) + 1
    columns = np.sort(order[:taken])
    values = system.solve(data, columns, device)[1].cpu().numpy()[split.tuning[split.scored]]
    targets = data.targets.select(columns).take(np.flatnonzero(split.tuning))
    known = ~targets.unknown.toarray()[:, targets.schema.owners]
    terms = _frequency_terms(data, columns)
    return calibration.fit_curve(values, targets.positives.toarray(), known, terms, seed)
