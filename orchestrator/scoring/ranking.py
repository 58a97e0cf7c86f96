"""Metrics of the order of scores: along a row (precision at k) and down a label (AUROC, mAP)."""

from collections.abc import Callable

import numpy as np

from labelfleet.orchestrator.scoring.cells import UNSCORED, at, packed
from labelfleet.orchestrator.scoring.counts import known_cells, known_outputs, ratio
from labelfleet.workers.features import Matrix
from labelfleet.workers.targets import Targets

DEPTH = 5


def best_cells(scores: Matrix, k: int) -> tuple[np.ndarray, np.ndarray]:
    """(rows, at most k) the highest scores and their outputs, best first; padded with UNSCORED."""
    values, outputs = packed(scores)
    k = min(k, values.shape[1])
    places = np.sort(np.argpartition(-values, k - 1, axis=1)[:, :k], axis=1)
    order = np.argsort(-np.take_along_axis(values, places, 1), axis=1, kind="stable")
    places = np.take_along_axis(places, order, 1)
    return np.take_along_axis(values, places, 1), np.take_along_axis(outputs, places, 1)


def top_k(scores: Matrix, k: int) -> np.ndarray:
    """The outputs of `best_cells`."""
    return best_cells(scores, k)[1]


def marked(marks: Matrix, outputs: np.ndarray) -> np.ndarray:
    """Whether each of the rows' `outputs`, as `top_k` gives them, is true in `marks`."""
    found = outputs != UNSCORED
    found[found] = at(marks, np.nonzero(found)[0], outputs[found])
    return found


def row_rankings(scores: Matrix, targets: Targets, propensity: np.ndarray) -> dict[str, np.ndarray]:
    """(rows,) for each metric along rows, and the two sums whose ratio is psp_at_5."""
    if not isinstance(scores, np.ndarray):
        scores = known_cells(scores, targets)
    elif targets.unknown.nnz:
        scores = np.where(known_outputs(targets), scores, UNSCORED)
    best = top_k(scores, DEPTH)
    hits = marked(targets.positives, best)
    discounts = 1 / np.log2(np.arange(DEPTH) + 2)
    true = np.diff(targets.positives.indptr)
    ideal = np.concatenate([[0], np.cumsum(discounts)])[np.minimum(true, DEPTH)]
    rows, outputs = targets.positives.nonzero()
    rarest_first = np.lexsort((propensity[outputs], rows))
    gains = (np.arange(len(rows)) - targets.positives.indptr[rows] < DEPTH) / propensity[
        outputs[rarest_first]
    ]
    return {f"p_at_{k}": hits[:, :k].sum(1) / k for k in (1, 3, 5)} | {
        "ndcg_at_5": ratio(hits @ discounts[: best.shape[1]], ideal),
        "gained": (hits / propensity[best]).sum(1),
        "attainable": np.bincount(rows, gains, len(targets)),
    }


def positive_keys(scores: Matrix, targets: Targets) -> np.ndarray:
    rows, outputs = targets.positives.nonzero()
    return _keys(at(scores, rows, outputs), outputs)


def _keys(scores: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """Integers that sort by output, then by score: the bits of a float ≥ 0 sort as it does."""
    return (outputs.astype(np.int64) << 32) | np.abs(scores, dtype=np.float32).view(np.int32)


def label_rankings(
    positives: np.ndarray, count_below: Callable[[np.ndarray], np.ndarray], n_outputs: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(outputs,) exact AUROC and average precision, NaN where undefined; `Outcomes.false_above`.

    With the `positive_keys` of all rows known, a second pass need only count the cells between
    them, so no label's scores are ever held whole. `count_below` sums `cells_below` over all rows.
    """
    keys, places, repeats = np.unique(positives, return_inverse=True, return_counts=True)
    owner = keys >> 32
    wanted = np.stack([owner << 32, keys, keys + 1, (owner + 1) << 32])
    edges, edge_places = np.unique(wanted, return_inverse=True)
    first, lower, not_higher, last = count_below(edges)[edge_places.reshape(wanted.shape)]

    def mean_by_label(values: np.ndarray) -> np.ndarray:
        return ratio(np.bincount(owner, repeats * values, n_outputs), true, np.nan)

    true = np.bincount(owner, repeats, n_outputs)
    true_above = np.cumsum(true)[owner] - np.cumsum(repeats)
    false_above = last - not_higher - true_above + (not_higher - lower - repeats) / 2
    auroc = mean_by_label(1 - ratio(false_above, last - first - true[owner], np.nan))
    return auroc, mean_by_label((true_above + repeats) / (last - lower)), false_above[places]


def cells_below(edges: np.ndarray, scores: Matrix, targets: Targets) -> np.ndarray:
    """How many known cells have a key below each of the sorted `edges`."""
    if not isinstance(scores, np.ndarray):
        scores, width = known_cells(scores, targets), scores.shape[1]
        taken = np.bincount(np.append(scores.indices, targets.unknown.indices), minlength=width)
        zeros_before = np.concatenate([[0], np.cumsum(len(targets) - taken)])
        stored = np.searchsorted(np.sort(_keys(scores.data, scores.indices)), edges)
        return stored + zeros_before[-(-edges >> 32)]  # a zero has its output's lowest key
    outputs = np.arange(scores.shape[1])[:, None]
    cells = _keys(np.sort(_blanks_last(scores, targets).T, axis=1), outputs)
    known = cells[(cells & 0xFFFFFFFF) != _BLANK] if targets.unknown.nnz else cells.ravel()
    return np.searchsorted(known, edges)


_BLANK = np.float32(np.inf).view(np.int32)


def _blanks_last(scores: np.ndarray, targets: Targets) -> np.ndarray:
    return np.where(known_outputs(targets), scores, np.inf) if targets.unknown.nnz else scores
