"""Features to a common scale, on which two unrelated rows lie about sqrt(2) apart."""

import warnings

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from labelfleet.workers.features import Features, Matrix
from labelfleet.workers.tables.scaling import (
    LARGEST_DEVIATION,
    SAMPLE_ROWS,
    Arrays,
    fit_columns,
    sample_rows,
    scale_rows,
)

TABLE = "table."  # begins the keys for the columns that stand beside an image's features
TABLE_SHARE = 0.2  # of the squared distances, for those columns

# Arrays of the object store are read-only, and are only read here.
warnings.filterwarnings("ignore", "The given NumPy array is not writable")
warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


def fit_scaling(features: Features, rows: np.ndarray, seed: int) -> Arrays:
    """Statistics for `scale`, from a sample of `rows`."""
    is_text = np.zeros(features.row_shape[0], bool)
    for block in features.column_blocks:
        is_text[block.start : block.stop] = block.kind == "text"
    if not features.parts:
        return fit_columns(sample_rows(features, rows, seed), is_text)
    parts = np.array([width for own in features.parts for width in own], np.int64)
    sample = features.take(np.sort(np.random.default_rng(seed).permutation(rows)[:SAMPLE_ROWS]))
    images, table = np.hsplit(sample.astype(np.float64), [parts.sum()])
    deviation = images.std(0)
    varies = np.ptp(images, axis=0) > 0
    factor = np.divide(1, deviation, out=np.zeros_like(deviation), where=varies)
    statistics = {
        "centre": images.mean(0).astype(np.float32),
        "factor": factor.astype(np.float32),
        "parts": parts,
        # Backbones count equally, and so do the depths within one.
        "shares": np.array(
            [1 / len(own) / len(features.parts) for own in features.parts for _ in own]
        ),
    }
    beside = fit_columns(table, is_text[parts.sum() :]) if table.size else {}
    return statistics | {TABLE + key: array for key, array in beside.items()}


def scale(statistics: Arrays, block: Matrix, device: str) -> Tensor:
    """(rows, width) float32; a sparse CSR tensor if the training table was sparse."""
    if "centre" not in statistics:
        table = scale_rows(statistics, block)
        return (tensor if isinstance(table, np.ndarray) else sparse_tensor)(table, device)
    dense = block.toarray() if isinstance(block, sparse.csr_array) else block
    dense, table = np.hsplit(dense, [len(statistics["centre"])])
    values = tensor(dense, device).float() - tensor(statistics["centre"], device)
    values.mul_(tensor(statistics["factor"], device)).clamp_(-LARGEST_DEVIATION, LARGEST_DEVIATION)
    parts = statistics["parts"].tolist()
    if not parts:  # a dense table of format 1
        return values.mul_(max(1, int(np.count_nonzero(statistics["factor"]))) ** -0.5)
    for part, share in zip(values.split(parts, dim=1), statistics["shares"], strict=True):
        part.mul_(share**0.5 / part.norm(dim=1, keepdim=True).clamp_(min=1e-12))
    if not table.shape[1]:
        return values
    own = {key.removeprefix(TABLE): one for key, one in statistics.items() if key.startswith(TABLE)}
    beside = tensor(scale_rows(own, table), device)
    return torch.cat([values * (1 - TABLE_SHARE) ** 0.5, beside * TABLE_SHARE**0.5], dim=1)


def tensor(array: np.ndarray, device: str) -> Tensor:
    """Shares the array's memory on the CPU: never write to it."""
    return torch.from_numpy(array).to(device)


def sparse_tensor(matrix: sparse.csr_array, device: str) -> Tensor:
    starts, columns, values = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    return torch.sparse_csr_tensor(
        starts,
        columns,
        values,
        matrix.shape,
        dtype=torch.float32,
        device=device,
        check_invariants=False,
    )
