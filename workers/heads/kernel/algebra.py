"""Dense linear algebra for the kernel head."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

GRAM_BANDS, SPARSE_BANDS = 8, 4
SPARSE_SHARE = 0.05  # of cells that are not zero, below which a sparse product is the quicker
SMALL_PRODUCT, SMALL_SIDE = 2**24, 256  # multiplications, and rows of a triangular factor

# On AMD's CPUs, oneDNN multiplies at twice the speed of the MKL that torch calls by default.
_onednn_product = getattr(torch.ops.mkldnn, "_linear_pointwise", None)


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T"""
    if _onednn_product and left.is_cpu and left.numel() * len(right) > SMALL_PRODUCT:
        return _onednn_product(left.contiguous(), right.contiguous(), None, "none", [], "")
    return left @ right.T


def solve_rows(factor: Tensor, rows: Tensor) -> Tensor:
    """Replaces `rows` with rows @ inverse(factor).T. By halves, so that the work is products."""
    if len(factor) <= SMALL_SIDE or not rows.is_cpu:
        return rows.copy_(torch.linalg.solve_triangular(factor.mT, rows, upper=True, left=False))
    half = len(factor) // 2
    solved = solve_rows(factor[:half, :half], rows[:, :half])
    solve_rows(factor[half:, half:], rows[:, half:].sub_(product(solved, factor[half:, :half])))
    return rows


def factorize(matrix: Tensor, ridge: float) -> Tensor:
    """The lower Cholesky factor of `matrix` + ridge. It changes the diagonal of `matrix`."""
    for _ in range(8):
        matrix.diagonal().add_(ridge)
        factor, failure = torch.linalg.cholesky_ex(matrix.mT, upper=False)
        if not failure:
            return factor
        ridge *= 4  # rounding has made an eigenvalue negative
    raise FloatingPointError("The kernel matrix is not finite.")


def invert_lower(factor: Tensor) -> Tensor:
    """By halves, as large products: LAPACK's routine is slow when its threads share cores."""
    half = len(factor) // 2
    if half < 128:
        identity = torch.eye(len(factor), device=factor.device)
        return torch.linalg.solve_triangular(factor, identity, upper=False)
    inverse = factor.new_zeros(factor.shape)
    inverse[:half, :half] = invert_lower(factor[:half, :half])
    inverse[half:, half:] = invert_lower(factor[half:, half:])
    transposed = product(inverse[:half, :half].T, factor[half:, :half])
    inverse[half:, :half] = product(inverse[half:, half:], transposed).neg_()
    return inverse


def solve_factored(factor: Tensor, values: Tensor) -> Tensor:
    # cholesky_solve would copy the factor, which all tasks share.
    half = torch.linalg.solve_triangular(factor, values, upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)


def add_upper_gram(gram: Tensor, rows: Tensor, sign: int) -> None:
    """Half the work of a full product. `factorize` reads only the upper triangle."""
    is_sparse = rows.is_cpu and rows[:64].count_nonzero() < SPARSE_SHARE * rows[:64].numel()
    step = -(-len(gram) // (SPARSE_BANDS if is_sparse else GRAM_BANDS))
    columns = rows.T if is_sparse else rows.T.contiguous()
    for start in range(0, len(gram), step):
        band, own = gram[start : start + step, start:], slice(start, start + step)
        if is_sparse:
            band.addmm_(rows[:, own].to_sparse_csr().t(), rows[:, start:], alpha=sign)
        else:
            band.add_(product(columns[own], columns[start:]), alpha=sign)


def inverse_blocks(root: Tensor, groups: np.ndarray, complement: bool) -> sparse.csr_array:
    """(rows, rows) the inverse of each group's block of R Rᵀ, or of its `complement` I - R Rᵀ."""
    order = np.argsort(groups, kind="stable")
    sizes = np.bincount(groups)[groups[order]]
    cells = []
    for size in np.unique(sizes):
        members = order[sizes == size].reshape(-1, size)
        if size == 1:
            blocks = torch.linalg.vector_norm(root, dim=1)[members].double().square()[:, None]
        else:
            strips = root[members].double()
            blocks = strips @ strips.mT
        if complement:
            blocks = torch.eye(size, device=root.device) - blocks
        values = torch.linalg.inv(blocks).float().cpu().numpy().ravel()
        cells.append((values, members.repeat(size, 1).ravel(), np.tile(members, size).ravel()))
    values, rows, columns = map(np.concatenate, zip(*cells, strict=True))
    return sparse.csr_array((values, (rows, columns)), (len(groups), len(groups)))
