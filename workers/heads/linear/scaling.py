"""Rows of any kind as CSR rows of about unit length."""

import numpy as np
from scipy import sparse

from labelfleet.workers.features import Features, Matrix, stack

# A weight on a feature of fewer rows would tell their labels, so such a feature is not read.
FEWEST_ROWS_A_FEATURE = 3
SAMPLE_ROWS, BLOCK_ROWS = 8192, 65536
LARGEST_DEVIATION = 10.0

Statistics = dict[str, np.ndarray]


def fit_scaling(features: Features, rows: np.ndarray, seed: int) -> Statistics:
    """Sparse counts are weighted as TF-IDF, and dense features are standardized."""
    if features.is_sparse:
        holders, are_counts = np.zeros(features.row_shape[0]), True
        for _, block in features.blocks(rows, BLOCK_ROWS):
            table = sparse.csr_array(block)
            holders += np.bincount(table.indices[table.data != 0], minlength=len(holders))
            are_counts &= bool((table.data == table.data.round()).all())
        rarity = 1 + np.log((1 + len(rows)) / (1 + holders)) if are_counts else 1
        return {"factor": (rarity * (holders >= FEWEST_ROWS_A_FEATURE)).astype(np.float32)}
    chosen = np.sort(np.random.default_rng(seed).permutation(rows)[:SAMPLE_ROWS])
    sample = features.take(chosen).astype(np.float64)
    read = (np.ptp(sample, axis=0) > 0) & (np.count_nonzero(sample, 0) >= FEWEST_ROWS_A_FEATURE)
    return {
        "centre": sample.mean(0) * read,
        "factor": np.divide(1, sample.std(0), out=np.zeros(len(read)), where=read),
        "unit_length": np.array(bool(features.parts)),
    }


def scale(statistics: Statistics, block: Matrix) -> sparse.csr_array:
    """Float32, with sorted indices."""
    factor = statistics["factor"]
    if "centre" not in statistics:
        return _scale_sparse(factor, sparse.csr_array(block))
    table = block if isinstance(block, np.ndarray) else block.toarray()
    values = ((table - statistics["centre"]) * factor).clip(-LARGEST_DEVIATION, LARGEST_DEVIATION)
    if statistics["unit_length"]:
        values /= np.linalg.norm(values, axis=1, keepdims=True).clip(1e-12)
    else:
        values /= np.sqrt((factor > 0).sum() or 1)
    rows, width = values.shape
    columns = np.tile(np.arange(width, dtype=np.int32), rows)
    starts = np.arange(rows + 1, dtype=np.int32 if values.size < 2**31 else np.int64) * width
    return sparse.csr_array((values.astype(np.float32).ravel(), columns, starts), values.shape)


def _scale_sparse(factor: np.ndarray, block: sparse.csr_array) -> sparse.csr_array:
    values = block.data.astype(np.float64)
    large = np.flatnonzero(np.abs(values) > 1)  # or one large count would drown the rest of its row
    values[large] = np.copysign(1 + np.log(np.abs(values[large])), values[large])
    values *= factor[block.indices]
    table = sparse.csr_array((values, block.indices.copy(), block.indptr.copy()), block.shape)
    table.eliminate_zeros()
    table.sort_indices()
    lengths = np.sqrt(squared_lengths(table)).clip(1e-300)
    table.data = (table.data / np.repeat(lengths, np.diff(table.indptr))).astype(np.float32)
    return table


def scale_all(statistics: Statistics, features: Features) -> sparse.csr_array:
    size = BLOCK_ROWS if features.is_sparse else SAMPLE_ROWS
    blocks = features.blocks(np.arange(len(features)), size)
    return sparse.csr_array(stack([scale(statistics, block) for _, block in blocks]))


def squared_lengths(x: sparse.csr_array) -> np.ndarray:
    return sparse.csr_array((np.square(x.data), x.indices, x.indptr), x.shape).sum(axis=1)
