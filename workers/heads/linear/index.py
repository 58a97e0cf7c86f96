"""Weights as an inverted index, and scoring with it. An index lists each feature's labels."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from labelfleet.workers.heads.linear.compiling import compiled, fixed, parts
from labelfleet.workers.heads.linear.solver import Arrays
from labelfleet.workers.heads.linear.training import Weights

Index = dict[str, np.ndarray]
WEIGHT_STEP = 1 / 512
# An index holds one or more clusters, one after another.
TYPES = {
    "label_starts": np.int64,  # (clusters + 1,) into `outputs` and `biases`
    "outputs": np.int32,
    "biases": np.float32,
    "feature_starts": np.int64,  # (clusters + 1,) into `features` and `weight_starts`
    "features": np.uint32,  # rising within a cluster
    "weight_starts": np.uint32,  # (features + 1,) into `labels` and `weights`
    "labels": np.uint16,  # numbered within the cluster
    "weights": np.int16,  # in steps
}
MOST_CLUSTER_LABELS = 2**15
# Filling a table of a cluster's features costs about as much as one search for so many of them.
FEATURES_A_SEARCH = 8


def build_index(clusters: Sequence[tuple[Weights, np.ndarray, np.ndarray]]) -> Index:
    """From each cluster's weights, and the outputs and rising features that they stand for."""
    pieces: dict[str, list[np.ndarray]] = {name: [] for name in TYPES}
    for weights, outputs, features in clusters:
        by_feature = weights.values.tocsc()
        lengths = np.diff(by_feature.indptr)
        used = np.flatnonzero(lengths)
        steps = (by_feature.data / WEIGHT_STEP).round().clip(-32767, 32767)
        own = ([len(outputs)], outputs, weights.biases, [len(used)], features[used], lengths[used])
        for name, piece in zip(TYPES, (*own, by_feature.indices, steps), strict=True):
            pieces[name].append(np.asarray(piece, TYPES[name]))
    index = {name: np.concatenate(own) for name, own in pieces.items()}
    for name in ("label_starts", "feature_starts", "weight_starts"):
        index[name] = np.append(0, np.cumsum(index[name])).astype(TYPES[name])
    return index


def best_margins(
    indexes: Sequence[Index],
    x: sparse.csr_array,
    depth: int,
    routes: tuple[np.ndarray, np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """(rows, depth) each row's highest margins and their outputs, in no order; padded with -inf.

    `routes` is (rows, beam) twice: what to add to the margins of a cluster, and that cluster's
    number among all of `indexes`, or -1. Without routes, every row meets every cluster. If there
    are no more outputs than `depth`, a margin's place in its row is its output.
    """
    rows, sizes = x.shape[0], [len(index["label_starts"]) - 1 for index in indexes]
    margins, outputs = np.full((rows, depth), -np.inf, np.float32), np.full((rows, depth), -1, "i4")
    in_place = sum(len(index["outputs"]) for index in indexes) <= depth
    if routes is None:
        spans = np.tile([0, rows], (sum(sizes), 1))
        visits = (np.arange(rows), np.zeros(rows, np.float32))
    else:
        shifts, clusters = (one.ravel() for one in routes)
        order = np.argsort(clusters, kind="stable")
        spans = np.searchsorted(clusters[order], np.arange(sum(sizes))[:, None] + [0, 1])
        visits = (order // routes[1].shape[1], shifts[order].astype(np.float32))
    slots, table = np.zeros(x.shape[1], np.int32), parts(x)
    for index, own in zip(indexes, np.split(spans, np.cumsum(sizes)[:-1]), strict=True):
        arrays = tuple(fixed(index[name], kind) for name, kind in TYPES.items())
        _visit(arrays, table, own, visits, slots, margins, outputs, in_place)
    return margins, outputs


@compiled()
def _replace_lowest(
    margins: np.ndarray, outputs: np.ndarray, row: int, margin: float, output: int
) -> None:
    """A row of `margins` is a heap with its lowest first."""
    place, depth = 0, margins.shape[1]
    while 2 * place + 1 < depth:
        child = 2 * place + 1
        if child + 1 < depth:
            child += margins[row, child + 1] < margins[row, child]
        if margins[row, child] >= margin:
            break
        margins[row, place], outputs[row, place] = margins[row, child], outputs[row, child]
        place = child
    margins[row, place], outputs[row, place] = margin, output


@compiled(boundscheck=True)  # the index may come from anybody's run folder
def _visit(
    index: Arrays,
    x: Arrays,
    spans: np.ndarray,
    visits: Arrays,
    slots: np.ndarray,
    margins: np.ndarray,
    outputs: np.ndarray,
    in_place: bool,
) -> None:
    """Score the rows that `spans` picks from `visits` for each cluster. `slots` holds zeros."""
    label_starts, own_outputs, biases, feature_starts, features, starts, labels, weights = index
    for cluster in range(len(spans)):
        first, low, high = (
            label_starts[cluster],
            feature_starts[cluster],
            feature_starts[cluster + 1],
        )
        sums = np.empty(label_starts[cluster + 1] - first, np.float32)
        searches = (spans[cluster, 1] - spans[cluster, 0]) * len(x[1]) // len(margins)
        tabled = high - low < FEATURES_A_SEARCH * searches
        for place in range(low, high if tabled else low):
            slots[features[place]] = place + 1
        for visit in range(spans[cluster, 0], spans[cluster, 1]):
            row, shift = visits[0][visit], visits[1][visit]
            sums[:] = 0
            for entry in range(x[0][row], x[0][row + 1]):
                feature, value = x[1][entry], x[2][entry] * np.float32(WEIGHT_STEP)
                if tabled:
                    place = slots[feature] - 1
                else:
                    place, left = low, high - low
                    while left > 1:
                        place += left // 2 * (features[place + left // 2] <= feature)
                        left -= left // 2
                    place = place if left and features[place] == feature else -1
                if place >= 0:
                    for weight in range(np.uint64(starts[place]), np.uint64(starts[place + 1])):
                        sums[labels[weight]] += value * np.float32(weights[weight])
            lowest = np.float32(-np.inf) if in_place else margins[row, 0]
            for label in range(len(sums)):
                margin = sums[label] + biases[first + label] + shift
                if margin > lowest:
                    output = own_outputs[first + label]
                    if in_place:
                        margins[row, output], outputs[row, output] = margin, output
                    else:
                        _replace_lowest(margins, outputs, row, margin, output)
                        lowest = margins[row, 0]
        for place in range(low, high if tabled else low):
            slots[features[place]] = 0
