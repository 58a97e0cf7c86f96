"""Dense linear algebra for the kernel head."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

GRAM_BANDS, SPARSE_BANDS = 8, 4
SPARSE_SHARE = 0.05  # of cells that are not zero, below which a sparse product is the quicker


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
    inverse[half:, :half] = -inverse[half:, half:] @ (factor[half:, :half] @ inverse[:half, :half])
    return inverse


def solve_factored(factor: Tensor, values: Tensor) -> Tensor:
    # cholesky_solve would copy the factor, which all tasks share.
    half = torch.linalg.solve_triangular(factor, values, upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)


def add_upper_gram(gram: Tensor, rows: Tensor, sign: int) -> None:
    """Half the work of a full product. `factorize` reads only the upper triangle."""
    is_sparse = rows.is_cpu and rows[:64].count_nonzero() < SPARSE_SHARE * rows[:64].numel()
    step = -(-len(gram) // (SPARSE_BANDS if is_sparse else GRAM_BANDS))
    for start in range(0, len(gram), step):
        band, left = gram[start : start + step, start:], rows[:, start : start + step]
        band.addmm_((left.to_sparse_csr() if is_sparse else left).t(), rows[:, start:], alpha=sign)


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
