"""From a sample of the rows: the scaling, gamma, the ridge and the landmarks."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from labelfleet.workers.features import Features, Matrix, stack
from labelfleet.workers.heads.kernel import mixtures
from labelfleet.workers.heads.kernel.algebra import factorize
from labelfleet.workers.heads.kernel.selection import choose_settings
from labelfleet.workers.heads.kernel.space import (
    as_matrix,
    as_tensor,
    fit_space,
    image_width,
    landmark_arrays,
    landmark_points,
    squared_distances,
    whiten,
    with_rows,
)
from labelfleet.workers.heads.kernel.sums import Basis, rows_to_keep
from labelfleet.workers.heads.scaling import SAMPLE_ROWS, scale
from labelfleet.workers.units import TrainingData

LINEAR_RIDGE = 2.0  # for rows of unit length
# A linear model of fewer features has too few weights, and a small kernel is quick enough.
WIDE_FROM, SMALL_KERNEL = 1024, 1024
# Cells of the largest matrices that grow with the rows: coefficients, and rows kept whole.
MOST_COEFFICIENTS = 2**27
MOST_KEPT_CELLS = 2**28
JITTER = 1e-3  # keeps the kernel of nearly equal landmarks positive definite


@dataclass(frozen=True)
class Settings:
    landmarks: int = 8192
    gamma: float | None = None
    ridge: float | None = None
    # Plain ridge regression, for a sparse table no wider than `landmarks`.
    linear: bool | Literal["wide"] = False

    def resolved(self, features: Features) -> "Settings":
        """With `linear` decided for these features."""
        width = features.row_shape[0]
        if self.linear == "wide" and features.is_sparse and width < WIDE_FROM:
            return Settings(min(self.landmarks, SMALL_KERNEL), self.gamma or 1.0, self.ridge or 1.0)
        linear = bool(self.linear) and features.is_sparse and width <= self.landmarks
        return Settings(self.landmarks, self.gamma, self.ridge, linear)

    def is_exact(self, data: TrainingData) -> bool:
        """Up to twice the landmarks, the exact solution is also the cheaper one."""
        targets = data.targets.take(np.flatnonzero(data.split.trainable))
        most = np.clip(
            MOST_COEFFICIENTS // targets.schema.n_outputs, self.landmarks, 2 * self.landmarks
        )
        return may_store_rows(data.features) and len(targets) <= most and not targets.unknown.nnz


def may_store_rows(features: Features) -> bool:
    """Only image features may: on a few thousand images, mixtures lose too much accuracy."""
    return image_width(features) == features.row_shape[0]


def sample_rows(settings: Settings, data: TrainingData, seed: int) -> np.ndarray:
    """The training rows that `fit_basis` reads, in order."""
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(data.split.trainable))
    # A new row has no part in the landmarks, so held-out rows are taken last.
    rows = rows[np.argsort(data.split.fold[rows] >= 0, kind="stable")]
    return np.sort(rows[: max(SAMPLE_ROWS, round(settings.landmarks / mixtures.MEANS_A_ROW))])


def take_rows(features: Features, rows: np.ndarray, shard: object, *, device: str) -> Matrix:
    """`features` holds one `shard`. As an argument, it draws the task to the node that has it."""
    return features.take(rows)


def fit_basis(
    settings: Settings, data: TrainingData, seed: int, *pieces: Matrix, device: str
) -> Basis:
    """`pieces` hold the features of `sample_rows`."""
    rows, block = sample_rows(settings, data, seed), stack(pieces)
    features = replace(data.features, shards=[block], sizes=(len(rows),), fetch=None)
    space = fit_space(features, np.arange(len(rows)), seed, device)
    # Scaled on the CPU, so that a GPU's rounding picks no other neighbours.
    points = as_matrix(scale(space, block, "cpu"))
    random = mixtures.secret_random(points[:, image_width(features) :], seed)
    secret = None if may_store_rows(features) else int(random.integers(2**63))
    if settings.linear:
        # The weights of a word that one row holds would give away that row's labels.
        holders = np.bincount(block.nonzero()[1], minlength=block.shape[1])
        space["linear_columns"] = np.flatnonzero(holders >= mixtures.FEWEST_HOLDERS)
        return Basis(space, 0.0, settings.ridge or LINEAR_RIDGE, None, secret)
    sample = TrainingData(features, data.targets.take(rows), data.split.take(rows))
    fixed = (settings.gamma, settings.ridge)
    gamma, ridge = choose_settings(sample, space, fixed, settings.landmarks, seed, device)
    affordable = MOST_KEPT_CELLS // max(1, int(rows_to_keep(data).sum()))
    most = min(settings.landmarks, max(mixtures.FEWEST_LANDMARKS, affordable))
    if may_store_rows(features) and len(rows) <= most:
        space = with_rows(space, block, device)
    else:
        most = min(most, mixtures.most_landmarks(int(data.split.trainable.sum())))
        landmarks = as_tensor(mixtures.mix_landmarks(points, most, random, device), device)
        space |= landmark_arrays(as_matrix(whiten(space, landmarks)))
    own = squared_distances(space, landmark_points(space, block.shape[1]), device, as_tensor)
    whitener = factorize(own.mul_(-gamma).exp_(), JITTER).cpu().numpy()
    return Basis(space, gamma, ridge, whitener, secret)
