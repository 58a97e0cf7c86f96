"""Features that boosted trees derive for one label from blocks too wide to read whole."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from labelfleet.workers.features import ColumnBlock, Matrix
from labelfleet.workers.units import deal_folds

ENCODING_FOLDS = 5
SMOOTHING_ROWS = 8.0  # a value's mean is pulled to the overall one as if by so many rows
MOST_TERMS, LEAST_Z_SCORE, FEWEST_POSITIVES = 24, 4.0, 3


@dataclass(frozen=True)
class Derived:
    values: np.ndarray  # (rows, blocks of codes + terms)
    means: list[np.ndarray]  # for each block of codes, what a new row gets for each value
    terms: np.ndarray  # their columns among the features


class WideBlocks:
    """The categories with many values, and the text, of some rows."""

    def __init__(
        self, features: Matrix, blocks: tuple[ColumnBlock, ...], groups: np.ndarray, seed: int
    ) -> None:
        self.code_blocks = [block for block in blocks if block.kind == "codes"]
        self.codes = [
            (features[:, start:stop] @ np.arange(stop - start)).astype(np.int64)
            for _, start, stop in self.code_blocks
        ]
        self.folds = deal_folds(groups, ENCODING_FOLDS, seed)
        spans = [np.arange(start, stop) for kind, start, stop in blocks if kind == "text"]
        self.text_columns = np.concatenate([np.zeros(0, int), *spans])
        self.text = sparse.csc_array(features[:, self.text_columns].astype(np.float32))
        self.holds = sparse.csr_array(self.text.T != 0, dtype=np.float32)

    def derive(self, labels: np.ndarray, learned: np.ndarray) -> Derived:
        """From the labels of the mask `learned` alone, so the other rows are scored as new ones."""
        prior = labels[learned].mean()
        residuals, columns, means = (labels - prior) * learned, [], []
        for codes, (_, start, stop) in zip(self.codes, self.code_blocks, strict=True):
            cells, shape = self.folds * (stop - start) + codes, (ENCODING_FOLDS, stop - start)
            sums, rows = (
                np.bincount(cells, weights, np.prod(shape)).reshape(shape)
                for weights in (residuals, learned)
            )
            means.append(sums.sum(0) / (rows.sum(0) + SMOOTHING_ROWS))
            # A row must not see its own label, nor that of its group.
            others = (sums.sum(0) - sums) / (rows.sum(0) - rows + SMOOTHING_ROWS)
            columns.append(np.where(learned, others.ravel()[cells], means[-1][codes]))
        terms = self._telling_terms(labels, learned, prior)
        values = np.column_stack([*columns, self.text[:, terms].toarray()]).astype(np.float32)
        return Derived(values, means, self.text_columns[terms])

    def _telling_terms(self, labels: np.ndarray, learned: np.ndarray, prior: float) -> np.ndarray:
        rows, hits = (self.holds @ np.c_[learned, labels * learned].astype(np.float32)).T
        excess = hits - prior * rows
        scores = abs(excess) / np.sqrt(rows * prior * (1 - prior) + 1)
        terms = np.flatnonzero((scores > LEAST_Z_SCORE) & (abs(excess) >= FEWEST_POSITIVES))
        return terms[np.argsort(-scores[terms], kind="stable")[:MOST_TERMS]]
