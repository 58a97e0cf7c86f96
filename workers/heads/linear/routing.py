"""The router: a linear SVM for each cluster of labels, which says whether a row has any of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy import sparse

from labelfleet.workers.heads.linear.index import TYPES, Index, best_margins, build_index
from labelfleet.workers.heads.linear.training import Round, Svm, Task, fit_blocks, joined

PREFIX = "router."
# A label's margin falls by this share of what its cluster's margin lacks of 1.
ROUTER_SHARE = 0.05
# A cluster has many rows, and need only reach the beam, so its SVM is solved more roughly.
ROUNDS = (Round(0.0, 0, 2.0), Round(-0.4, 1, 1.0), Round(-0.8, 2, 0.6))
HIGHEST_COST = 0.5


def fit_router(
    svm: Svm, task: Task, clusters: Sequence[np.ndarray]
) -> tuple[list[Index], list[list[np.ndarray]]]:
    """Each stage's router, and for each cluster the rows that each stage routes to it.

    Those are the rows that have one of its labels, and the others that come closest.
    """
    starts = np.append(0, np.cumsum(list(map(len, clusters))))
    members = sparse.csr_array((np.ones(starts[-1], bool), np.concatenate(clusters), starts))
    positives = members @ task.positives
    whole = replace(task, positives=positives, blanks=sparse.csr_array(positives.shape))
    numbers, features = np.arange(len(clusters)), np.arange(task.x.shape[1])
    svm = replace(svm, cost=min(svm.cost, HIGHEST_COST), rounds=ROUNDS, refit_rounds=ROUNDS[::2])
    routers, routed = [], []
    for blocks in zip(*fit_blocks(svm, whole), strict=True):
        index = build_index([(joined([weights for weights, _ in blocks]), numbers, features)])
        routers.append({PREFIX + name: array for name, array in index.items()})
        routed.append([rows[a:b] for _, (ends, rows, _) in blocks for a, b in pairwise(ends)])
    return routers, list(map(list, zip(*routed, strict=True)))


def narrowed(
    task: Task, labels: np.ndarray, routed: Sequence[np.ndarray]
) -> tuple[Task, np.ndarray]:
    """A cluster's task on the rows routed to it, and the features that those rows have."""
    rows = np.unique(np.concatenate(routed))
    x, numbers = task.x[rows], np.zeros(task.x.shape[1], np.int32)
    numbers[x.indices] = 1
    features = np.flatnonzero(numbers)
    numbers[features] = np.arange(len(features))
    x = sparse.csr_array((x.data, numbers[x.indices], x.indptr), (len(rows), len(features)))
    positives, blanks = task.positives[labels][:, rows], task.blanks[labels][:, rows]
    stages = [np.isin(rows, own) for own in routed]
    return Task(x, task.squared_lengths[rows], positives, blanks, stages, task.refits), features


def route(
    indexes: Sequence[Index], x: sparse.csr_array, beam: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """The `routes` of `best_margins`; None if the indexes have no router."""
    if PREFIX + "outputs" not in indexes[0]:
        return None
    routers = list(_numbered_in_turn(indexes))
    margins, clusters = best_margins(routers, x, min(beam, routers[-1]["outputs"][-1] + 1))
    return ROUTER_SHARE * np.minimum(margins - 1, 0), clusters


def _numbered_in_turn(indexes: Sequence[Index]) -> Iterator[Index]:
    first = 0
    for index in indexes:
        router = {name: index[PREFIX + name] for name in TYPES}
        yield router | {"outputs": router["outputs"] + first}
        first += len(router["outputs"])
