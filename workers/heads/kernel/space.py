"""The space in which rows are compared, and the Gaussian kernel on it."""

from collections.abc import Callable

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from labelfleet.workers.features import Features, Matrix
from labelfleet.workers.heads.kernel.algebra import SPARSE_SHARE, product
from labelfleet.workers.heads.scaling import SAMPLE_ROWS, fit_scaling, scale, sparse_tensor, tensor
from labelfleet.workers.units import SCORING_ROWS

Arrays = dict[str, np.ndarray]
# A few directions carry most of an image vector's variance. Damping them lets the others count;
# full whitening, a power of 0.5, would amplify noise.
WHITENING_POWER = 0.15
WIDEST_WHITENED = 4096
DENSE_CELLS = 2**24
FEW_ROWS = 64  # too few to repay making sparse landmarks dense


def image_width(features: Features) -> int:
    """How many leading features come from backbones. The others are a table's."""
    return sum(map(sum, features.parts))


def fit_space(features: Features, rows: np.ndarray, seed: int, device: str) -> Arrays:
    space = fit_scaling(features, rows, seed)
    if 0 < (width := image_width(features)) <= WIDEST_WHITENED:
        sample = np.sort(np.random.default_rng(seed).permutation(rows)[:SAMPLE_ROWS])
        points = scale(space, features.take(sample), device)[:, :width]
        variances, directions = torch.linalg.eigh(points.T @ points)
        variances = variances.clamp(min=0) + variances.mean() + 1e-12
        space["rotation"] = (directions * variances**-WHITENING_POWER).cpu().numpy()
    return space


def whiten(space: Arrays, points: Tensor) -> Tensor:
    """Scaled `points`, with the image features rotated and brought back to their length."""
    if "rotation" not in space:
        return points
    image, columns = points.tensor_split([len(space["rotation"])], dim=1)
    rotated = functional.normalize(image @ tensor(space["rotation"], str(points.device)))
    return torch.hstack([rotated * image.norm(dim=1, keepdim=True), columns])


def _points(space: Arrays, block: Matrix, device: str) -> Tensor:
    points = scale(space, block, device)
    if len(space.get("rotation", ())) == points.shape[1]:
        return functional.normalize(product(points, tensor(space["rotation"], device).T))
    return whiten(space, points)


def as_matrix(points: Tensor) -> Matrix:
    points = points.cpu()
    if not points.is_sparse_csr:
        return points.numpy()
    parts = (points.values(), points.col_indices(), points.crow_indices())
    return sparse.csr_array(tuple(part.numpy() for part in parts), shape=points.shape)


def as_tensor(points: Matrix, device: str) -> Tensor:
    is_dense = isinstance(points, np.ndarray)
    return tensor(points, device) if is_dense else sparse_tensor(points, device)


def landmark_arrays(points: Matrix) -> Arrays:
    lengths = {"lengths": (points * points).sum(1).astype(np.float32)}
    if isinstance(points, np.ndarray):
        return {"points": points} | lengths
    return {"values": points.data, "indices": points.indices, "indptr": points.indptr} | lengths


def with_rows(space: Arrays, block: Matrix, device: str) -> Arrays:
    """`space`, with the rows of `block` as its landmarks."""
    return space | landmark_arrays(as_matrix(_points(space, block, device)))


def landmark_points(space: Arrays, width: int) -> Matrix:
    if "points" in space:
        return space["points"]
    stored = (space["values"], space["indices"], space["indptr"])
    return sparse.csr_array(stored, (len(space["lengths"]), width))


def squared_distances(
    space: Arrays,
    block: Matrix,
    device: str,
    to_points: Callable[[Matrix, str], Tensor] | None = None,
) -> Tensor:
    """(rows, landmarks). Give `as_tensor` for a block that holds points of the space already."""
    lengths = tensor(space["lengths"], device)
    landmarks = as_tensor(landmark_points(space, block.shape[1]), device)
    step = int(np.clip(DENSE_CELLS // block.shape[1], 1, SCORING_ROWS))
    is_full = len(space.get("values", ())) > SPARSE_SHARE * landmarks.numel()
    if is_full and block.shape[0] > FEW_ROWS:
        landmarks = landmarks.to_dense()
    for start in range(0, max(1, block.shape[0]), step):
        rows = block[start : start + step]
        points = (to_points(rows, device) if to_points else _points(space, rows, device)).to_dense()
        if landmarks.is_sparse_csr:
            out = (landmarks @ points.T.contiguous()).T.contiguous()
        else:
            out = product(points, landmarks)
        out.mul_(-2).add_(lengths).add_(points.square().sum(1, keepdim=True)).clamp_(min=0)
        if step >= block.shape[0]:
            return out
        if not start:
            result = out.new_empty(block.shape[0], len(lengths))
        result[start : start + step] = out
    return result


def kernel(space: Arrays, gamma: float, block: Matrix, device: str) -> Tensor:
    """(rows, landmarks) similarities from 0 to 1; without landmarks, the features and a one."""
    if "lengths" in space:
        return squared_distances(space, block, device).mul_(-gamma).exp_()
    points = _points(space, block, device)
    if "linear_columns" in space:
        points = as_tensor(as_matrix(points)[:, space["linear_columns"]], device)
    return functional.pad(points.to_dense(), (0, 1), value=1.0)
