"""scikit-learn's random forests as a few flat arrays.

A scikit-learn tree keeps a count for every class at every node. With a powerset's hundreds of
classes a forest takes gigabytes, though nearly all leaves hold one class. Here only the leaves'
non-zero shares are kept, in arrays that a run stores as they are.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from labelfleet.workers.features import Matrix
from labelfleet.workers.tables.descent import DESCENT_PAIRS, descend
from labelfleet.workers.threads import granted_threads

GROWN_CELLS = 2**23  # rows x classes x trees in scikit-learn's form at a time
THREADED_ROWS = 1000  # smaller trees spend their time in the interpreter
DENSE_CELLS = 2**24
BIN_ROWS = 5


def is_forest(estimator: Any) -> bool:
    kind = type(estimator)
    return kind.__module__.startswith("sklearn.") and kind.__name__ in (
        "RandomForestClassifier",
        "ExtraTreesClassifier",
    )


def coarsened(features: Matrix, bins: int) -> Matrix:
    """Each value replaced by the mean of its bin, which holds several rows.

    A full-grown forest puts thresholds half way between single rows' values, and those values
    could be solved for. On these features, its thresholds tell only the bins.
    """
    if isinstance(features, np.ndarray):
        return np.column_stack([_bin_means(column, bins) for column in features.T])
    columns = sparse.csc_array(features, copy=True)
    for column in np.flatnonzero(abs(columns.sign() - columns).sum(0)):
        values = columns.data[columns.indptr[column] : columns.indptr[column + 1]]
        values[:] = _bin_means(values, bins)
    return columns.tocsr()


def _bin_means(values: np.ndarray, bins: int) -> np.ndarray:
    distinct, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(distinct) <= 2 and np.isin(distinct, (0, 1)).all():
        return values
    if len(values) < BIN_ROWS:
        return np.ones_like(values)
    size, ends = max(BIN_ROWS, len(values) // bins), np.cumsum(counts)
    # For a bin that starts at each distinct value, where the next one starts.
    following, firsts = (np.searchsorted(ends, ends - counts + size) + 1).tolist(), [0]
    final = np.searchsorted(ends, len(values) - BIN_ROWS, "right")
    while following[firsts[-1]] <= final:
        firsts.append(following[firsts[-1]])
    means = np.add.reduceat(distinct * counts, firsts) / np.add.reduceat(counts, firsts)
    return np.repeat(means, np.diff([*firsts, len(distinct)]))[places].astype(values.dtype)


def grow(forest: Any, features: Matrix, codes: np.ndarray) -> dict[str, np.ndarray]:
    """Fit `forest` to `codes` from 0, and take its trees. Leaves are numbered ~0, ~1, ..."""
    roots, children, columns, thresholds, leaves = [], [], [], [], []
    n_splits = n_leaves = 0
    for tree in _trees(forest, features, codes):
        splits = tree.children_left >= 0
        number = np.where(
            splits, n_splits + np.cumsum(splits) - 1, ~(n_leaves + np.cumsum(~splits) - 1)
        )
        roots.append(number[0])
        children.append(number[np.c_[tree.children_left[splits], tree.children_right[splits]]])
        columns.append(tree.feature[splits])
        thresholds.append(tree.threshold[splits])
        values, at_leaf = tree.value[:, 0], np.flatnonzero(~splits)
        leaf, code = np.nonzero((values > 0)[at_leaf])
        leaves.append((np.bincount(leaf), code, values[at_leaf[leaf], code]))
        n_splits, n_leaves = n_splits + len(columns[-1]), n_leaves + len(at_leaf)
    sizes, classes, shares = (np.concatenate(pieces) for pieces in zip(*leaves, strict=True))
    return {
        "roots": np.array(roots, np.int32),
        "children": np.concatenate(children).astype(np.int32),
        "columns": np.concatenate(columns).astype(np.int32),
        "thresholds": np.concatenate(thresholds),
        "leaf_starts": np.r_[0, np.cumsum(sizes)].astype(np.int32),
        "leaf_classes": classes.astype(np.int32),
        "leaf_shares": shares,
    }


def _trees(forest: Any, features: Matrix, codes: np.ndarray) -> Iterator[Any]:
    """The trees of one `fit`, grown a few at a time; a warm start draws the same seeds."""
    total = forest.n_estimators
    if forest.n_jobs is None and len(codes) >= THREADED_ROWS:
        forest.set_params(n_jobs=granted_threads())
    step = max(4 * (forest.n_jobs or 1), GROWN_CELLS // (len(codes) * (codes.max() + 1)), 1)
    if forest.oob_score or forest.class_weight:  # these do not mix with warm starts
        step = total
    forest.set_params(warm_start=step < total)
    for done in range(0, total, step):
        forest.set_params(n_estimators=min(total, done + step)).fit(features, codes)
        yield from (member.tree_ for member in forest.estimators_[done:])
        forest.estimators_ = [None] * len(forest.estimators_)


def probabilities(forest: dict[str, np.ndarray], features: Matrix, n_classes: int) -> np.ndarray:
    """(rows, n_classes) what the forest's `predict_proba` would give."""
    starts, trees = forest["leaf_starts"], len(forest["roots"])
    shares = sparse.csr_array(
        (forest["leaf_shares"], forest["leaf_classes"], starts), (len(starts) - 1, n_classes)
    )
    shares.check_format(full_check=True)  # the arrays may come from a file
    step = max(1, min(DESCENT_PAIRS // trees, DENSE_CELLS // features.shape[1]))
    totals = []
    for start in range(0, features.shape[0], step):
        block = features[start : start + step]
        block = block if isinstance(block, np.ndarray) else block.toarray()
        reached = descend(forest, np.ascontiguousarray(block, np.float32))
        votes = sparse.csr_array(
            (np.ones(len(reached)), reached, np.arange(0, len(reached) + 1, trees)),
            (len(block), shares.shape[0]),
        )
        votes.check_format(full_check=True)
        totals.append((votes @ shares).toarray())
    return np.concatenate(totals) / trees
