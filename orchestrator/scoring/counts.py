"""Metrics of decisions, from counts. A trailing axis of the counts scores many rules at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

import numpy as np
from scipy import sparse

from labelfleet.workers.features import Matrix
from labelfleet.workers.targets import Targets


@dataclass(frozen=True)
class Counts:
    """Hits, predictions and true answers among the known cells, by row and by output."""

    is_tags: bool
    row_hits: np.ndarray
    row_predicted: np.ndarray
    row_true: np.ndarray
    row_known: np.ndarray  # targets that are not blank
    label_hits: np.ndarray
    label_predicted: np.ndarray
    label_true: np.ndarray

    @classmethod
    def of(cls, decisions: Matrix, targets: Targets) -> "Counts":
        given, width = known_cells(sparse.csr_array(decisions), targets), targets.schema.n_outputs
        hits = given.multiply(targets.positives)
        return cls(
            targets.schema.is_tags,
            hits.sum(axis=1),
            given.sum(axis=1),
            np.diff(targets.positives.indptr),
            known_targets(targets),
            np.bincount(hits.nonzero()[1], minlength=width),
            np.bincount(given.nonzero()[1], minlength=width),
            targets.counts(),
        )

    @classmethod
    def join(cls, blocks: Sequence["Counts"]) -> "Counts":
        joined = {}
        for name in (field.name for field in fields(cls)[1:]):
            parts = [getattr(block, name) for block in blocks]
            joined[name] = np.concatenate(parts) if name.startswith("row") else np.sum(parts, 0)
        return cls(blocks[0].is_tags, **joined)

    @property
    def row_errors(self) -> np.ndarray:
        """Targets that are wrong."""
        missed = self.row_true - self.row_hits
        return missed + self.row_predicted - self.row_hits if self.is_tags else missed

    @property
    def row_f1(self) -> np.ndarray:
        return ratio(2 * self.row_hits, self.row_predicted + self.row_true, 1)

    @property
    def label_precision(self) -> np.ndarray:
        return ratio(self.label_hits, self.label_predicted)

    @property
    def label_recall(self) -> np.ndarray:
        return ratio(self.label_hits, self.label_true)

    @property
    def label_f1(self) -> np.ndarray:
        return ratio(2 * self.label_hits, self.label_predicted + self.label_true)

    def row_mean(self, values: np.ndarray) -> np.ndarray:
        return mean_where(values, self.row_known > 0)


def known_outputs(targets: Targets) -> np.ndarray:
    """(rows, outputs) bool. It is dense, so pass a block of rows."""
    return ~targets.unknown.toarray()[:, targets.schema.owners]


def known_cells(block: sparse.csr_array, targets: Targets) -> sparse.csr_array:
    """`block` without the cells of blank targets."""
    if not targets.unknown.nnz:
        return block
    blank = targets.unknown if targets.schema.is_tags else targets.unknown[:, targets.schema.owners]
    return (block - block.multiply(blank).astype(np.float32)).astype(block.dtype).sorted_indices()


def known_targets(targets: Targets) -> np.ndarray:
    return len(targets.schema.names) - np.diff(targets.unknown.indptr)


def ratio(above: np.ndarray, below: np.ndarray, otherwise: float | np.ndarray = 0) -> np.ndarray:
    return np.where(below > 0, above / np.where(below > 0, below, 1), otherwise)


def mean_where(values: np.ndarray, counted: np.ndarray) -> np.ndarray:
    return ratio((values * counted).sum(0), counted.sum(0))


def _label_f1(c: Counts) -> np.ndarray:
    precision = mean_where(c.label_precision, c.label_true > 0)
    recall = mean_where(c.label_recall, c.label_true > 0)
    return ratio(2 * precision * recall, precision + recall)


DECISION_METRICS: dict[str, Callable[[Counts], np.ndarray]] = {
    "samples_f1": lambda c: c.row_mean(c.row_f1),
    "imageclef_f1": lambda c: mean_where(c.row_f1, c.row_true > 0),
    "precision": lambda c: c.row_mean(ratio(c.row_hits, c.row_predicted, c.row_true == 0)),
    "recall": lambda c: c.row_mean(ratio(c.row_hits, c.row_true, c.row_predicted == 0)),
    "micro_f1": lambda c: ratio(2 * c.row_hits.sum(0), (c.row_predicted + c.row_true).sum(0)),
    "macro_f1": lambda c: mean_where(c.label_f1, c.label_predicted + c.label_true > 0),
    "label_f1": _label_f1,
    "exact_match": lambda c: c.row_mean(c.row_errors == 0),
    "hamming_score": lambda c: ratio((c.row_known - c.row_errors).sum(0), c.row_known.sum(0)),
    "sub_exact_match": lambda c: c.row_mean(c.row_errors <= 1),
}
