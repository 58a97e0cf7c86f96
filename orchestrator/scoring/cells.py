"""Blocks of scores or decisions, (rows, outputs), which are dense or sparse.

A sparse block is a canonical CSR array. A cell that it lacks was not scored, and counts as 0.
"""

import numpy as np
from scipy import sparse

from labelfleet.workers.features import Matrix
from labelfleet.workers.targets import at as at

# Only tags have sparse scores, and only where there are more than this many.
MOST_DENSE_TAGS = 1024
UNSCORED = -1


def dense(block: Matrix) -> np.ndarray:
    return block if isinstance(block, np.ndarray) else block.toarray()


def row_numbers(block: sparse.csr_array) -> np.ndarray:
    """The row of each stored cell."""
    return np.repeat(np.arange(block.shape[0]), np.diff(block.indptr))


def packed(scores: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """(rows, most scores in a row) each row's scores and their outputs, padded with UNSCORED."""
    if isinstance(scores, np.ndarray):
        return scores, np.broadcast_to(np.arange(scores.shape[1]), scores.shape)
    lengths = np.diff(scores.indptr)
    filled = np.arange(lengths.max(initial=1)) < lengths[:, None]
    values = np.full(filled.shape, UNSCORED, scores.dtype)
    outputs = np.full(filled.shape, UNSCORED, scores.indices.dtype)
    values[filled], outputs[filled] = scores.data, scores.indices
    return values, outputs


def unpacked(
    values: np.ndarray, outputs: np.ndarray, kept: np.ndarray, width: int
) -> sparse.csr_array:
    """The inverse of `packed`, for the cells of the mask `kept`."""
    starts = np.concatenate([[0], np.cumsum(kept.sum(1))])
    return sparse.csr_array((values[kept], outputs[kept], starts), (len(kept), width))


def widened(block: Matrix, places: np.ndarray, width: int) -> Matrix:
    """`block` as the rising columns `places` of a block of zeros."""
    if isinstance(block, np.ndarray):
        wide = np.zeros((*block.shape[:-1], width), block.dtype)
        wide[..., places] = block
        return wide
    parts = (block.data, places[block.indices], block.indptr)
    return sparse.csr_array(parts, (block.shape[0], width))
