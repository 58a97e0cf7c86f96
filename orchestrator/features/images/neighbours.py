"""Each row's nearest rows, from a forest of random projection trees, in time n log n."""

from collections.abc import Iterator

import numpy as np

LEAF_ROWS = 1024  # that are compared with each other; with no more rows, the search is exact


def unit(vectors: np.ndarray) -> np.ndarray:
    values = vectors.astype(np.float32)
    return values / np.maximum(np.linalg.norm(values, axis=-1, keepdims=True), 1e-9)


def nearest(keys: np.ndarray, count: int, trees: int) -> tuple[np.ndarray, np.ndarray]:
    """(rows, count) the numbers of rows at the smallest angles, nearest first, and the cosines."""
    count, random = min(count, len(keys) - 1), np.random.default_rng(0)
    found = np.full((len(keys), count), -1, np.int32)
    cosines = np.full(found.shape, -2, np.float32)
    for _ in range(trees if len(keys) > LEAF_ROWS else 1):
        for rows in _leaves(keys, np.arange(len(keys)), random):
            own = unit(keys[rows])
            products = own @ own.T
            np.fill_diagonal(products, -2)
            best = np.argpartition(products, -count, axis=1)[:, -count:]
            new = np.take_along_axis(products, best, 1)
            new[(rows[best][:, :, None] == found[rows][:, None]).any(2)] = -2
            others, values = np.hstack([found[rows], rows[best]]), np.hstack([cosines[rows], new])
            order = np.argsort(-values, axis=1, kind="stable")[:, :count]
            found[rows] = np.take_along_axis(others, order, 1)
            cosines[rows] = np.take_along_axis(values, order, 1)
    return found, cosines


def _leaves(
    keys: np.ndarray, rows: np.ndarray, random: np.random.Generator
) -> Iterator[np.ndarray]:
    if len(rows) <= LEAF_ROWS:
        yield rows
        return
    one, other = unit(keys[random.choice(rows, 2, replace=False)])
    parts = np.array_split(rows, len(rows) // 2**15 + 1)
    heights = np.concatenate([unit(keys[part]) @ (one - other) for part in parts])
    for half in np.array_split(rows[np.argpartition(heights, len(rows) // 2)], 2):
        yield from _leaves(keys, half, random)
