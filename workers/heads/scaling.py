"""Features to a common scale, on which two unrelated rows lie about sqrt(2) apart."""

import warnings

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from labelfleet.workers.features import Features, Matrix

SAMPLE_ROWS = 8192
# A feature that hardly varies in training must not dominate a later row in which it does.
LARGEST_DEVIATION = 10.0

# Arrays of the object store are read-only, and are only read here.
warnings.filterwarnings("ignore", "The given NumPy array is not writable")
warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


def fit_scaling(features: Features, rows: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    """Statistics for `scale`, from a sample of `rows`."""
    if sparse.issparse(features.shard(0)):
        return _fit_sparse(features.take(rows))
    chosen = np.sort(np.random.default_rng(seed).permutation(rows)[:SAMPLE_ROWS])
    sample = features.take(chosen).astype(np.float64)
    deviation = sample.std(0)
    varies = np.ptp(sample, axis=0) > 0
    factor = np.divide(1, deviation, out=np.zeros_like(deviation), where=varies)
    return {
        "centre": sample.mean(0).astype(np.float32),
        "factor": factor.astype(np.float32),
        "parts": np.array([width for own in features.parts for width in own], np.int64),
        # Backbones count equally, and so do the depths within one.
        "shares": np.array(
            [1 / len(own) / len(features.parts) for own in features.parts for _ in own]
        ),
    }


def _fit_sparse(table: sparse.csr_array) -> dict[str, np.ndarray]:
    largest = abs(table).max(axis=0).toarray().ravel()
    factor = np.divide(1, largest, out=np.zeros(len(largest)), where=largest > 0)
    return {"factor": factor.astype(np.float32)}


def scale(statistics: dict[str, np.ndarray], block: Matrix, device: str) -> Tensor:
    """(rows, width) float32; a sparse CSR tensor if the training table was sparse."""
    if "centre" not in statistics:
        return _scale_sparse(
            statistics["factor"], sparse.csr_array(block, dtype=np.float32), device
        )
    dense = block.toarray() if isinstance(block, sparse.csr_array) else block
    values = tensor(dense, device).float() - tensor(statistics["centre"], device)
    values.mul_(tensor(statistics["factor"], device)).clamp_(-LARGEST_DEVIATION, LARGEST_DEVIATION)
    parts = statistics["parts"].tolist()
    if not parts:
        return values.mul_(max(1, int(np.count_nonzero(statistics["factor"]))) ** -0.5)
    for part, share in zip(values.split(parts, dim=1), statistics["shares"], strict=True):
        part.mul_(share**0.5 / part.norm(dim=1, keepdim=True).clamp_(min=1e-12))
    return values


def _scale_sparse(factor: np.ndarray, block: sparse.csr_array, device: str) -> Tensor:
    values = block.data * factor[block.indices]
    owners = np.repeat(np.arange(block.shape[0]), np.diff(block.indptr))
    lengths = np.sqrt(np.bincount(owners, np.square(values), block.shape[0]))
    values /= np.maximum(lengths, 1e-12)[owners]
    return sparse_tensor(
        sparse.csr_array((values, block.indices, block.indptr), block.shape), device
    )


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
