"""The space in which rows are compared, and the Gaussian kernel on it."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from labelfleet.workers.features import Features, Matrix
from labelfleet.workers.heads.scaling import SAMPLE_ROWS, fit_scaling, scale, sparse_tensor, tensor
from labelfleet.workers.units import SCORING_ROWS

Arrays = dict[str, np.ndarray]
# A few directions carry most of an image vector's variance. Damping them lets the others count;
# full whitening, a power of 0.5, would amplify noise.
WHITENING_POWER = 0.15
WIDEST_WHITENED = 4096
DENSE_CELLS = 2**24


def fit_space(features: Features, rows: np.ndarray, seed: int, device: str) -> Arrays:
    space = fit_scaling(features, rows, seed)
    if features.parts and features.row_shape[0] <= WIDEST_WHITENED:
        sample = np.sort(np.random.default_rng(seed).permutation(rows)[:SAMPLE_ROWS])
        points = scale(space, features.take(sample), device)
        variances, directions = torch.linalg.eigh(points.T @ points)
        variances = variances.clamp(min=0) + variances.mean() + 1e-12
        space["rotation"] = (directions * variances**-WHITENING_POWER).cpu().numpy()
    return space


def _points(space: Arrays, block: Matrix, device: str) -> Tensor:
    points = scale(space, block, device)
    if "rotation" in space:
        return functional.normalize(points @ tensor(space["rotation"], device))
    return points


def with_landmarks(space: Arrays, block: Matrix, device: str) -> Arrays:
    """`space`, with the rows of `block` as the points that other rows are compared with."""
    points = _points(space, block, device).cpu()
    if not points.is_sparse_csr:
        return space | {"points": points.numpy(), "lengths": points.square().sum(1).numpy()}
    parts = (points.values(), points.col_indices(), points.crow_indices())
    matrix = sparse.csr_array(tuple(part.numpy() for part in parts), shape=points.shape)
    stored = {"values": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr}
    return space | stored | {"lengths": matrix.power(2).sum(1).astype(np.float32)}


def squared_distances(space: Arrays, block: Matrix, device: str) -> Tensor:
    """(rows, landmarks)"""
    lengths = tensor(space["lengths"], device)
    if "points" in space:
        landmarks = tensor(space["points"], device)
    else:
        stored = (space["values"], space["indices"], space["indptr"])
        landmarks = sparse_tensor(sparse.csr_array(stored, (len(lengths), block.shape[1])), device)
    result = torch.empty(block.shape[0], len(lengths), device=device)
    step = int(np.clip(DENSE_CELLS // block.shape[1], 1, SCORING_ROWS))
    for start in range(0, block.shape[0], step):
        points, out = _points(space, block[start : start + step], device), result[start:][:step]
        if points.is_sparse_csr:
            points = points.to_dense()
            out.copy_((landmarks @ points.T.contiguous()).T)
        else:
            torch.mm(points, landmarks.T, out=out)
        out.mul_(-2).add_(lengths).add_(points.square().sum(1, keepdim=True)).clamp_(min=0)
    return result


def kernel(space: Arrays, gamma: float, block: Matrix, device: str) -> Tensor:
    """(rows, landmarks) similarities from 0 to 1; without landmarks, the features and a one."""
    if "lengths" not in space:
        return functional.pad(_points(space, block, device).to_dense(), (0, 1), value=1.0)
    return squared_distances(space, block, device).mul_(-gamma).exp_()
