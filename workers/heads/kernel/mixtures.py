"""Landmarks that are no training row, so that a run can be shared without its table.

A landmark is the mean of some rows that lie close together, with noise. A cell that one or two of
those rows dominate, such as a rare word or an outlier, is left out. There are fewer means than
rows, so they are not an invertible system.
"""

import hashlib

import numpy as np
from scipy import sparse

from labelfleet.workers.features import Matrix, stack
from labelfleet.workers.heads.kernel.space import as_tensor, landmark_arrays, squared_distances
from labelfleet.workers.units import SCORING_ROWS

# Sparse rows have few cells in common, so it takes more of them to fill a landmark.
MIXED_ROWS, MIXED_SPARSE_ROWS = 16, 32
SPARSE_SHARE = 0.2
FEWEST_ROWS = 40  # for any means
FEWEST_HOLDERS = 3  # of a cell, a column or a label, for it to be stored
NOISE = 0.15  # as a share of the root mean square of the mixed cells
SECOND_SHARE = 0.5  # of a centre's cells
MEANS_A_ROW = 0.75
# Past so many means, a smaller share of the rows is nearly as accurate and much quicker.
MANY_MEANS, FEW_MEANS_A_ROW = 3000, 0.4
# A small table has too few means. Random points of the columns' mean and spread make up the rest.
FEWEST_LANDMARKS, MOST_RANDOM_POINTS, RANDOM_SPREAD = 256, 1024, 0.7
SECRET_ROWS = 256
GRID = 2.0**-9  # sums of products of its multiples are exact in float32


def most_landmarks(rows: int) -> int:
    """For a table of so many training rows."""
    return max(MANY_MEANS, int(FEW_MEANS_A_ROW * rows))


def mix_landmarks(points: Matrix, most: int, random: np.random.Generator, device: str) -> Matrix:
    """At most `most` landmarks from (rows, width) scaled `points`."""
    rows, width = points.shape
    means = min(most, int(MEANS_A_ROW * rows)) if rows >= FEWEST_ROWS else 0
    pieces = [_noisy_means(points, means, random, device)] if means else []
    fewest = np.clip(0 if sparse.issparse(points) else width, FEWEST_LANDMARKS, MOST_RANDOM_POINTS)
    if (missing := min(most, fewest) - means) > 0:
        pieces.append(_random_points(points, missing, random))
    return stack(pieces).astype(np.float32)


def secret_random(columns: Matrix, seed: int) -> np.random.Generator:
    """A generator that the same table repeats, and that the run's seed alone does not.

    It is seeded by how some rows rank along a direction, which rounding does not change.
    """
    random = np.random.default_rng(seed)
    chosen = columns[random.permutation(columns.shape[0])[:SECRET_ROWS]]
    ranks = np.argsort((chosen * random.normal(size=columns.shape[1])).sum(1), kind="stable")
    digest = hashlib.sha256(ranks.astype("<i8").tobytes()).digest()
    return np.random.default_rng([seed, *digest])


def _cells(matrix: Matrix) -> np.ndarray:
    """The stored values, to change in place."""
    return matrix if isinstance(matrix, np.ndarray) else matrix.data


def _is_shared(magnitudes: Matrix, squares: Matrix) -> Matrix:
    """From sums over rows: whether more than two of them have a real part in each sum."""
    return magnitudes * magnitudes > (FEWEST_HOLDERS - 0.95) * squares


def _noisy_means(points: Matrix, count: int, random: np.random.Generator, device: str) -> Matrix:
    filled = (points != 0).sum(1)
    size = MIXED_SPARSE_ROWS if filled.mean() < SPARSE_SHARE * points.shape[1] else MIXED_ROWS
    # Rows with few cells repeat each other, so fuller rows are likelier to be taken.
    rows = np.argsort(random.exponential(size=len(filled)) / (filled + 0.1))[:count]
    # Neighbours of one row would outline that row, so each centre takes its cells from two.
    first = points[rows]
    change = points[random.permutation(rows)] - first
    _cells(change)[:] *= random.random(_cells(change).shape, np.float32) < SECOND_SHARE
    members = _nearest(points, first + change, size, device)
    weights = np.ones(members.size, np.float32)
    starts = np.arange(count + 1) * size
    mixing = sparse.csr_array((weights, members.ravel(), starts), (count, points.shape[0]))
    squares = mixing @ (points * points)
    shared = _is_shared(mixing @ abs(points), squares)
    noise = squares * shared / size
    cells = _cells(noise)
    cells[:] = NOISE * np.sqrt(cells) * random.standard_normal(cells.shape, np.float32)
    landmarks = (mixing @ points) * shared / size + noise
    return landmarks if isinstance(landmarks, np.ndarray) else landmarks.sorted_indices()


def _nearest(points: Matrix, centres: Matrix, size: int, device: str) -> np.ndarray:
    """(centres, size) row numbers. On a grid, they are the same for any number of threads."""
    points, centres = (np.rint(one / GRID).astype("f4") * GRID for one in (points, centres))
    rows, found = landmark_arrays(points), []
    for start in range(0, centres.shape[0], SCORING_ROWS):
        block = centres[start : start + SCORING_ROWS]
        distances = squared_distances(rows, block, device, as_tensor).cpu().numpy()
        found.append(np.sort(np.argpartition(distances, size)[:, :size]))
    return np.concatenate(found)


def _random_points(points: Matrix, count: int, random: np.random.Generator) -> Matrix:
    rows, width = points.shape
    mean, squares = points.sum(0) / rows, (points * points).sum(0)
    is_dense = isinstance(points, np.ndarray)
    columns = np.flatnonzero(is_dense | _is_shared(abs(points).sum(0), squares))
    spread = RANDOM_SPREAD * np.sqrt((squares / rows - mean**2).clip(0))
    cells = mean[columns] + spread[columns] * random.normal(size=(count, len(columns)))
    if is_dense:
        return cells
    stored = (cells.ravel(), np.tile(columns, count), np.arange(count + 1) * len(columns))
    return sparse.csr_array(stored, (count, width))
