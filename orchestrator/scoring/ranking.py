"""Metrics of the order of scores: along a row (precision at k) and down a label (AUROC, mAP)."""

from collections.abc import Callable

import numpy as np

from labelfleet.orchestrator.scoring.counts import known_outputs, ratio
from labelfleet.workers.targets import Targets

DEPTH = 5


def top_k(scores: np.ndarray, k: int) -> np.ndarray:
    """(rows, min(k, outputs)) the outputs with the highest scores, best first."""
    k = min(k, scores.shape[1])
    chosen = np.sort(np.argpartition(-scores, k - 1, axis=1)[:, :k], axis=1)
    order = np.argsort(-np.take_along_axis(scores, chosen, 1), axis=1, kind="stable")
    return np.take_along_axis(chosen, order, 1)


def row_rankings(
    scores: np.ndarray, targets: Targets, propensity: np.ndarray
) -> dict[str, np.ndarray]:
    """(rows,) for each metric along rows, and the two sums whose ratio is psp_at_5."""
    if targets.unknown.nnz:
        scores = np.where(known_outputs(targets), scores, -1)
    best = top_k(scores, DEPTH)
    hits = np.take_along_axis(targets.positives.toarray(), best, 1)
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


def positive_keys(scores: np.ndarray, targets: Targets) -> np.ndarray:
    rows, outputs = targets.positives.nonzero()
    return _keys(scores[rows, outputs], outputs)


def _keys(scores: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """Integers that sort by output, then by score: the bits of a float ≥ 0 sort as it does."""
    return (outputs.astype(np.int64) << 32) | np.abs(scores, dtype=np.float32).view(np.int32)


def label_rankings(
    positives: np.ndarray, count_below: Callable[[np.ndarray], np.ndarray], n_outputs: int
) -> tuple[np.ndarray, np.ndarray]:
    """(outputs,) exact AUROC and average precision, NaN where undefined.

    With the `positive_keys` of all rows known, a second pass need only count the cells between
    them, so no label's scores are ever held whole. `count_below` sums `cells_below` over all rows.
    """
    keys, repeats = np.unique(positives, return_counts=True)
    owner = keys >> 32
    edges = np.unique(np.concatenate([keys, keys + 1, np.arange(n_outputs + 1) << 32]))
    counted = count_below(edges)

    def below(key: np.ndarray) -> np.ndarray:
        return counted[np.searchsorted(edges, key)]

    true = np.bincount(owner, repeats, n_outputs)
    false = np.diff(below(np.arange(n_outputs + 1) << 32)) - true
    true_from_here = np.cumsum(true)[owner] - np.cumsum(repeats) + repeats
    precision = true_from_here / (below((owner + 1) << 32) - below(keys))
    mean_rank = (below(keys) + below(keys + 1) + 1) / 2 - below(owner << 32)
    wins = np.bincount(owner, repeats * mean_rank, n_outputs) - true * (true + 1) / 2
    average_precision = ratio(np.bincount(owner, repeats * precision, n_outputs), true, np.nan)
    return ratio(wins, true * false, np.nan), average_precision


def cells_below(edges: np.ndarray, scores: np.ndarray, targets: Targets) -> np.ndarray:
    """How many known cells have a key below each of the sorted `edges`."""
    outputs = np.arange(scores.shape[1])[:, None]
    cells = _keys(np.sort(_blanks_last(scores, targets).T, axis=1), outputs)
    known = cells[(cells & 0xFFFFFFFF) != _BLANK] if targets.unknown.nnz else cells.ravel()
    return np.searchsorted(known, edges)


_BLANK = np.float32(np.inf).view(np.int32)


def _blanks_last(scores: np.ndarray, targets: Targets) -> np.ndarray:
    return np.where(known_outputs(targets), scores, np.inf) if targets.unknown.nnz else scores
