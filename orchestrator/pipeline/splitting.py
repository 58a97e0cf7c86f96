"""Seeded, stratified validation splits that keep groups and identical rows on one side."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from labelfleet.workers.targets import Targets
from labelfleet.workers.units import Split

FEWEST_GROUPS = 6
# Validation scores may be a dense rows x labels array, so their size is bounded.
MOST_SCORED_CELLS = 2**26
MOST_SCORED_ROWS = 6000
MOST_FOLDS = 10
REPORTED_SHARE = 3  # one scored group in so many chooses nothing


@dataclass(frozen=True)
class RowConstraints:
    """What a split must respect. The arrays are (rows,)."""

    groups: np.ndarray  # rows with one number stay on one side
    valid: np.ndarray | None = None  # rows to validate on, and never learn from
    seen_by_backbone: np.ndarray | None = None  # rows that fine-tuned it, and so cannot validate
    validate: bool = True  # if not, decisions are plain, and rows are held out only to tune heads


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


def repeated_rows(digests: np.ndarray) -> np.ndarray | None:
    """The rows' digests as a key of groups; None where features are so coarse that rows repeat."""
    distinct = len(np.unique(digests))
    return digests if distinct >= max(2 * FEWEST_GROUPS, len(digests) / 10) else None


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
    seen_by_backbone: np.ndarray | None = None,
    cells_a_row: int | None = None,
) -> Split:
    """Hold out as many folds as it takes to score `wanted_rows`, or else the rows of `valid`.

    `seen_by_backbone` marks whole groups that the backbone was tuned on; they are never held out.
    `cells_a_row` is the number of scores that a row gets, if not one for each output.
    """
    size, width = len(targets), cells_a_row or targets.schema.n_outputs
    limit = int(np.clip(MOST_SCORED_CELLS // width, 100, MOST_SCORED_ROWS))
    free = np.arange(size) if seen_by_backbone is None else np.flatnonzero(~seen_by_backbone)
    places, fold, trainable = np.full(size, -1), np.full(size, -1), np.ones(size, bool)
    if len(free):
        places[free] = stratified_places(targets.take(free), groups[free], seed)
    if valid is not None:
        trainable, refit = ~valid, False
        fold[free[valid[free]]] = 0
    elif places.max() + 1 < FEWEST_GROUPS:
        return replace(Split.without_validation(size), group=groups)
    else:
        # With a refit, rows that are held out but not scored would serve nothing.
        fold_rows = min(fraction * size, limit) if refit else fraction * size
        parts = int(np.clip(round(len(free) / fold_rows), 1, places.max() + 1))
        folds = max(1, round(min(wanted_rows, limit) * parts / len(free))) if refit else 1
        folds = min(folds, MOST_FOLDS)
        fold[free] = np.where(places[free] % parts < folds, places[free] % parts, -1)
    held = np.flatnonzero(fold >= 0)
    random = np.random.default_rng(seed)
    scored, reported = np.zeros(size, bool), np.zeros(size, bool)
    scored[random.permutation(held)[: limit + limit // 4]] = True
    _, turns = np.unique(places[scored], return_inverse=True)
    reported[scored] = turns % REPORTED_SHARE == 1
    return Split(trainable, groups, fold, scored, reported, refit)
