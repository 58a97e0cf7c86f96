"""The cells likeliest to be mislabelled, from scores of a model that has not seen their rows."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from labelfleet.orchestrator.scoring.cells import at, row_numbers
from labelfleet.orchestrator.scoring.counts import ratio
from labelfleet.workers.targets import Targets

LEAST_DOUBT = 0.5
OTHER_LABELS_WEIGHT = 0.3  # beside the score; more would blur it where labels are independent
PAIRS_AT_ONCE = 2**22


@dataclass(frozen=True)
class Suspects:
    """Cells, likeliest error first."""

    rows: np.ndarray
    outputs: np.ndarray
    given: np.ndarray  # True if given but unlikely; False if missing but likely
    scores: np.ndarray


def find_suspects(scores: sparse.csr_array, truth: Targets) -> Suspects:
    """`scores` holds the true cells and the likely ones, but no blanks. It is canonical.

    A missing tag is doubted as much as it scores. A given label is doubted by how far its support
    falls short of that label's mean, so that labels which are always hard do not fill the list.
    """
    positives = truth.positives
    rows, outputs = row_numbers(positives), positives.indices
    own = at(scores, rows, outputs)
    support = own + OTHER_LABELS_WEIGHT * _from_other_labels(positives)
    usual = ratio(np.bincount(outputs, support), np.bincount(outputs))
    doubt = 1 - ratio(support, usual[outputs], 1)
    given = np.ones(len(rows), bool)
    if truth.schema.is_tags:
        missing = ((scores > LEAST_DOUBT) > positives).nonzero()
        likely = at(scores, *missing)
        rows, outputs = np.r_[rows, missing[0]], np.r_[outputs, missing[1]]
        own, doubt, given = np.r_[own, likely], np.r_[doubt, likely], np.r_[given, likely < 0]
    order = np.flatnonzero(doubt > LEAST_DOUBT)
    order = order[np.argsort(-doubt[order], kind="stable")]
    return Suspects(rows[order], outputs[order], given[order], own[order])


def _from_other_labels(positives: sparse.csr_array) -> np.ndarray:
    """For each true cell, how often its label goes with the row's other labels in other rows."""
    labels, rows, counted = positives.indices, row_numbers(positives), positives.astype(np.int32)
    together = sparse.csr_array(counted.T @ counted)
    together.sort_indices()
    rows_with, lengths = together.diagonal(), np.diff(positives.indptr)[rows]
    sums = np.zeros(len(labels))
    step = max(1, PAIRS_AT_ONCE // lengths.max(initial=1))
    for start in range(0, len(labels), step):
        own = np.arange(start, min(start + step, len(labels)))
        others = positives[rows[own]]
        cells = row_numbers(others)
        label, other = labels[own][cells], others.indices
        shares = (at(together, label, other) - 1) / rows_with[other] * (label != other)
        sums[own] = np.bincount(cells, shares)
    means = ratio(sums, lengths - 1)
    # A label that stands alone has no such evidence either way, and gets the label's mean.
    usual = ratio(np.bincount(labels, means), np.bincount(labels, lengths > 1))
    return np.where(lengths > 1, means, usual[labels])


def disagreeing_copies(copies: np.ndarray, truth: Targets) -> list[np.ndarray]:
    """The rows of each group of `copies` in which one row has a label that another denies."""
    groups = np.unique(copies, return_inverse=True)[1]
    members = sparse.csr_array((np.ones(len(groups), np.int32), (groups, np.arange(len(groups)))))
    having = sparse.coo_array(members @ truth.positives)
    blank = at(members @ truth.unknown, having.row, truth.schema.owners[having.col])
    disagreeing = np.unique(having.row[having.data + blank < np.bincount(groups)[having.row]])
    return [members.indices[slice(*members.indptr[one : one + 2])] for one in disagreeing]
