"""The two factorizations. Each is built once, as plain arrays, and then solves any labels."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from labelfleet.workers.heads.kernel.space import Arrays, kernel
from labelfleet.workers.heads.scaling import sparse_tensor, tensor
from labelfleet.workers.targets import Targets
from labelfleet.workers.units import Split, TrainingData

PASS_ROWS = 2048
GRAM_BANDS, SPARSE_BANDS = 8, 4
SPARSE_SHARE = 0.05  # of cells that are not zero, below which a sparse product is the quicker
JITTER = 1e-4  # lets landmarks be alike
IMPUTATION_STEPS = 200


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
    """By halves, as large products: LAPACK's own routine crawls when its threads share cores."""
    half = len(factor) // 2
    if half < 128:
        identity = torch.eye(len(factor), device=factor.device)
        return torch.linalg.solve_triangular(factor, identity, upper=False)
    inverse = factor.new_zeros(factor.shape)
    inverse[:half, :half] = invert_lower(factor[:half, :half])
    inverse[half:, half:] = invert_lower(factor[half:, half:])
    inverse[half:, :half] = -inverse[half:, half:] @ (factor[half:, :half] @ inverse[:half, :half])
    return inverse


def _solve(factor: Tensor, values: Tensor) -> Tensor:
    # cholesky_solve would copy the factor, which all tasks share.
    half = torch.linalg.solve_triangular(factor, values, upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)


def _truth(targets: Targets, rows: np.ndarray, device: str) -> Tensor:
    return tensor(targets.positives[rows].toarray(), device).float()


@dataclass(frozen=True)
class ExactSystem:
    """Every training row is a landmark, and leaving a group out has a closed form.

    With A the inverse of the kernel matrix and c the coefficients, a model that never saw group g
    gives it y[g] - inverse(A[g, g]) @ c[g]. The held-out groups are ordered last, because the last
    block of A needs only the last block of the factor.
    """

    rows: np.ndarray
    factor: np.ndarray
    leave_out: sparse.csr_array  # (scored rows, last rows): the blocks inverse(A[g, g])
    outside: np.ndarray | None  # or, where the scored rows are never trained on, their kernel

    @staticmethod
    def order(split: Split) -> np.ndarray:
        rows = np.flatnonzero(split.trainable)
        groups = split.group[rows]
        return rows[np.lexsort((groups, np.isin(groups, split.group[split.scored])))]

    @classmethod
    def build(
        cls, data: TrainingData, space: Arrays, gamma: float, ridge: float, device: str
    ) -> "ExactSystem":
        split, rows = data.split, cls.order(data.split)
        factor = factorize(kernel(space, gamma, data.features.take(rows), device), ridge)
        scored, nothing = np.flatnonzero(split.scored), sparse.csr_array((0, 0))
        if not (split.scored & split.trainable).any():
            outside = kernel(space, gamma, data.features.take(scored), device)
            return cls(rows, factor.cpu().numpy(), nothing, outside.cpu().numpy())
        last = rows[np.isin(split.group[rows], split.group[scored])]
        root = invert_lower(factor[-len(last) :, -len(last) :]).T.contiguous().cpu().numpy()
        edges = np.flatnonzero(np.diff(split.group[last], prepend=-1, append=-1))
        strips = (root[start:stop, start:].astype(float) for start, stop in pairwise(edges))
        blocks = [np.linalg.inv(strip @ strip.T) for strip in strips]
        leave_out = sparse.csr_array(sparse.block_diag(blocks, "csr", np.float32))
        in_order = np.argsort(last)
        return cls(
            rows, factor.cpu().numpy(), leave_out[in_order[split.scored[last[in_order]]]], None
        )

    def solve(self, data: TrainingData, columns: np.ndarray, device: str) -> tuple[Tensor, Tensor]:
        """(landmarks, outputs) coefficients, and (scored rows, outputs) held-out values."""
        targets = data.targets.select(columns)
        coefficients = _solve(tensor(self.factor, device), _truth(targets, self.rows, device))
        if self.outside is not None:
            return coefficients, tensor(self.outside, device) @ coefficients
        errors = self.leave_out @ coefficients[-self.leave_out.shape[1] :].cpu().numpy()
        truth = _truth(targets, np.flatnonzero(data.split.scored), device)
        return coefficients, truth - tensor(errors, device)


@dataclass(frozen=True)
class LandmarkSystem:
    """Nyström's method: ridge regression on each row's whitened kernel with the landmarks.

    One pass over the rows gathers sums. A fold's model subtracts its rows from those sums.
    Without landmarks, it is plain ridge regression on the features.
    """

    whitener: np.ndarray | None  # Cholesky factor of the landmarks' own kernel
    factors: list[np.ndarray]  # of the normal equations: each fold's, then that of all rows
    sums: np.ndarray  # (outputs, landmarks) of the rows that have each label
    kept_rows: np.ndarray  # held out, or with blank cells
    kept: np.ndarray  # (kept rows, landmarks) their whitened kernel

    @staticmethod
    def rows_to_keep(data: TrainingData) -> np.ndarray:
        split = data.split
        special = (split.fold >= 0) | (np.diff(data.targets.unknown.indptr) > 0)
        return np.flatnonzero(special & split.trainable | split.scored)

    @classmethod
    def build(
        cls,
        data: TrainingData,
        space: Arrays,
        landmarks: np.ndarray | None,
        gamma: float,
        ridge: float,
        device: str,
    ) -> "LandmarkSystem":
        split, size, whitener = data.split, data.features.row_shape[0] + 1, None
        if landmarks is not None:
            own = kernel(space, gamma, data.features.take(landmarks), device)
            size, whitener = len(own), factorize(own, JITTER)
            del own
        kept_rows = cls.rows_to_keep(data)
        kept = torch.empty(len(kept_rows), size, device=device)
        gram = torch.zeros(size, size, device=device)
        sums = torch.zeros(data.targets.schema.n_outputs, size, device=device)
        for rows, block in data.features.blocks(
            np.flatnonzero(split.trainable | split.scored), PASS_ROWS
        ):
            white = kernel(space, gamma, block, device)
            if whitener is not None:
                white = torch.linalg.solve_triangular(whitener.mT, white, upper=True, left=False)
            keep = np.flatnonzero(np.isin(rows, kept_rows))
            kept[np.searchsorted(kept_rows, rows[keep])] = white[keep]
            white, rows = white[split.trainable[rows]], rows[split.trainable[rows]]
            _add_upper_gram(gram, white, 1)
            by_label = sparse.csr_array(data.targets.positives[rows].T, dtype=np.float32)
            present = np.flatnonzero(np.diff(by_label.indptr))
            if len(present):
                sums.index_add_(
                    0, tensor(present, device), sparse_tensor(by_label[present], device) @ white
                )
        # What the landmarks cannot express of a row acts as noise, which takes more ridge.
        ridge += max(0.0, 1 - float(gram.trace()) / int(split.trainable.sum()))
        factors = []
        for fold in range(split.fold.max() + 1 if split.trainable.all() else 0):
            without = gram.clone()
            _add_upper_gram(without, kept[split.fold[kept_rows] == fold], -1)
            factors.append(factorize(without, ridge).cpu().numpy())
        factors.append(factorize(gram, ridge).cpu().numpy())
        stored = None if whitener is None else whitener.cpu().numpy()
        return cls(stored, factors, sums.cpu().numpy(), kept_rows, kept.cpu().numpy())

    def solve(self, data: TrainingData, columns: np.ndarray, device: str) -> tuple[Tensor, Tensor]:
        """(landmarks, outputs) coefficients, and (scored rows, outputs) held-out values."""
        split, targets = data.split, data.targets.select(columns).take(self.kept_rows)
        sums = tensor(self.sums[data.targets.schema.outputs(columns)], device).T
        kept, truth = tensor(self.kept, device), _truth(targets, np.arange(len(targets)), device)
        blank = targets.unknown.toarray()[:, targets.schema.owners]
        blank &= split.trainable[self.kept_rows, None]
        values = torch.zeros_like(truth)
        for fold, stored in enumerate(self.factors):
            is_final = fold == len(self.factors) - 1
            out = (
                ~split.trainable[self.kept_rows] if is_final else split.fold[self.kept_rows] == fold
            )
            factor, held = tensor(stored, device), kept[out]
            weights = _solve(factor, sums if is_final else sums - held.T @ truth[out])
            _leave_out_blanks(weights, factor, kept, blank & ~out[:, None])
            values[out] = held @ weights
        if self.whitener is not None:
            whitener = tensor(self.whitener, device)
            weights = torch.linalg.solve_triangular(whitener.mT, weights, upper=True)
        return weights, values[split.scored[self.kept_rows]]


def _add_upper_gram(gram: Tensor, rows: Tensor, sign: int) -> None:
    """Half the work of a full product. `factorize` reads only the upper triangle."""
    thin = rows.is_cpu and rows[:64].count_nonzero() < SPARSE_SHARE * rows[:64].numel()
    step = -(-len(gram) // (SPARSE_BANDS if thin else GRAM_BANDS))
    for start in range(0, len(gram), step):
        band, left = gram[start : start + step, start:], rows[:, start : start + step]
        band.addmm_((left.to_sparse_csr() if thin else left).t(), rows[:, start:], alpha=sign)


def _leave_out_blanks(weights: Tensor, factor: Tensor, kept: Tensor, blank: np.ndarray) -> None:
    """Correct `weights`, which were fitted with zeros in the blank cells.

    A cell that holds the model's own value adds nothing to the loss, as if it were left out.
    Those values solve a linear system, here by conjugate gradients for all outputs at once.
    """
    rows, outputs = np.flatnonzero(blank.any(1)), np.flatnonzero(blank.any(0))
    if not len(rows):
        return
    white = kept if len(rows) == len(kept) else kept[rows]
    mask = tensor(blank[rows][:, outputs], str(kept.device))
    residual = (white @ weights[:, outputs]) * mask
    direction, size = residual.clone(), residual.square().sum(0)
    small = 1e-8 * size + 1e-20
    for _ in range(IMPUTATION_STEPS):
        active = size > small
        if not active.any():
            break
        change = _solve(factor, white.T @ direction)
        effect = direction - (white @ change) * mask
        step = torch.where(active, size / (direction * effect).sum(0).clamp(min=1e-30), 0)
        weights[:, outputs] += step * change
        residual -= step * effect
        size, before = residual.square().sum(0), size
        direction = residual + torch.where(active, size / before, 0) * direction
