"""Seeded, stratified validation splits that keep groups and identical rows on one side."""

import hashlib
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from workers.features import Matrix
from workers.targets import Targets
from workers.units import Split

FEWEST_GROUPS = 6
# Validation scores are the one dense rows x labels array, so their size is bounded.
MOST_SCORED_CELLS = 2**26
MOST_SCORED_ROWS = 6000
REPORTED_SHARE = 3  # one scored group in so many chooses nothing


def join_groups(rows: int, *keys: Sequence[object] | np.ndarray | None) -> np.ndarray:
    """(rows,) group numbers, equal for rows linked by a common value of any of `keys`."""
    links = []
    for key in keys:
        if key is not None:
            _, first, inverse = np.unique(np.asarray(key), return_index=True, return_inverse=True)
            links.append(first[inverse])
    if not links:
        return np.arange(rows)
    cells = (np.tile(np.arange(rows), len(links)), np.concatenate(links))
    graph = sparse.coo_array((np.ones(len(cells[0])), cells), shape=(rows, rows))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)


def repeated_rows(table: Matrix) -> list[bytes] | None:
    """A key that copies of a row share; None where features are so coarse that rows must repeat."""
    if isinstance(table, np.ndarray):
        contents = (row.tobytes() for row in table)
    else:
        spans = map(slice, table.indptr[:-1], table.indptr[1:])
        contents = (table.indices[span].tobytes() + table.data[span].tobytes() for span in spans)
    keys = [hashlib.blake2b(content, digest_size=12).digest() for content in contents]
    return keys if len(set(keys)) >= max(2 * FEWEST_GROUPS, len(keys) / 10) else None


def stratified_places(targets: Targets, groups: np.ndarray, seed: int) -> np.ndarray:
    """(rows,) each row's group's place in an order that puts like groups side by side.

    Groups are sorted by their rarest label, so dealing them in turn spreads every rare label.
    """
    _, groups = np.unique(groups, return_inverse=True)
    random = np.random.default_rng(seed)
    counts = targets.counts()
    rarity = np.argsort(np.lexsort((random.random(len(counts)), counts)))
    rarest = np.full(groups.max() + 1, len(counts))
    rows, outputs = targets.positives.nonzero()
    np.minimum.at(rarest, groups[rows], rarity[outputs])
    return np.argsort(np.lexsort((random.random(len(rarest)), rarest)))[groups]


def make_split(
    targets: Targets,
    groups: np.ndarray,
    *,
    seed: int,
    fraction: float = 0.2,
    wanted_rows: int = 0,
    refit: bool = True,
    valid: np.ndarray | None = None,
) -> Split:
    """Hold out as many folds as it takes to score `wanted_rows`, or else the rows of `valid`."""
    size = len(targets)
    limit = int(np.clip(MOST_SCORED_CELLS // targets.schema.n_outputs, 100, MOST_SCORED_ROWS))
    places = stratified_places(targets, groups, seed)
    if valid is not None:
        trainable, fold, refit = ~valid, np.where(valid, 0, -1), False
    elif places.max() + 1 < FEWEST_GROUPS:
        return Split.without_validation(size)
    else:
        parts = round(1 / fraction)
        if refit:  # rows that are held out but not scored would serve nothing
            parts = max(parts, -(-size // limit))
        parts = min(parts, int(places.max()) + 1)
        folds = np.clip(round(min(wanted_rows, limit) * parts / size), 1, parts) if refit else 1
        trainable, fold = np.ones(size, bool), np.where(places % parts < folds, places % parts, -1)
    held = np.flatnonzero(fold >= 0)
    random = np.random.default_rng(seed)
    scored, reported = np.zeros(size, bool), np.zeros(size, bool)
    scored[random.permutation(held)[: limit + limit // 4]] = True
    _, turns = np.unique(places[scored], return_inverse=True)
    reported[scored] = turns % REPORTED_SHARE == 1
    return Split(trainable, groups, fold, scored, reported, refit)
