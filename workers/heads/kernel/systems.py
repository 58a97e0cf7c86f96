"""The two factorizations. Each is built once, as plain arrays, and then solves any labels."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from labelfleet.workers.heads.kernel.algebra import (
    factorize,
    inverse_blocks,
    invert_lower,
    product,
    solve_factored,
)
from labelfleet.workers.heads.kernel.mixtures import FEWEST_HOLDERS
from labelfleet.workers.heads.kernel.space import Arrays, kernel
from labelfleet.workers.heads.scaling import tensor
from labelfleet.workers.targets import Targets
from labelfleet.workers.units import Split, TrainingData

IMPUTATION_STEPS = 200
WEIGHT_NOISE = 0.1  # as a share of the standard error that the weights would have on random labels
# Held-out values that differ by less than this share of their size differ only by rounding.
ROUNDING = 1e-3


class Solution(NamedTuple):
    coefficients: Tensor  # (landmarks, outputs)
    held_out: Tensor  # (scored rows, outputs)


def _truth(targets: Targets, rows: np.ndarray, device: str) -> Tensor:
    """(rows, outputs + 1) the labels, and one that every row has."""
    return functional.pad(
        tensor(targets.positives[rows].toarray(), device).float(), (0, 1), value=1
    )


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
        root = invert_lower(factor[-len(last) :, -len(last) :]).T
        leave_out = inverse_blocks(root, split.group[last], complement=False)
        in_order = np.argsort(last)
        return cls(
            rows, factor.cpu().numpy(), leave_out[in_order[split.scored[last[in_order]]]], None
        )

    def solve(self, data: TrainingData, columns: np.ndarray, device: str) -> Solution:
        split, targets = data.split, data.targets.select(columns)
        weights = solve_factored(tensor(self.factor, device), _truth(targets, self.rows, device))
        if self.outside is not None:
            return Solution(weights[:, :-1], tensor(self.outside, device) @ weights[:, :-1])
        errors = self.leave_out @ weights[-self.leave_out.shape[1] :].cpu().numpy()
        values = _truth(targets, np.flatnonzero(split.scored), device) - tensor(errors, device)
        held_out = restore_means(values[:, :-1], values[:, -1:], targets, split, split.group)
        return Solution(weights[:, :-1], held_out)


@dataclass(frozen=True)
class LandmarkSystem:
    """Nyström's method: ridge regression on each row's whitened kernel with the landmarks.

    Without landmarks, it is plain ridge regression on the features. With H the hat matrix, a model
    that never saw group g gives it y[g] - inverse(I - H[g, g]) @ residuals[g]. Blank cells and
    large groups take folds instead: a fold's model subtracts its rows from the sums.
    """

    whitener: np.ndarray | None  # Cholesky factor of the landmarks' own kernel
    factors: list[np.ndarray]  # of the normal equations: each fold's, then that of all rows
    sums: np.ndarray  # (outputs + 1, landmarks) of the rows that have each label, then of all rows
    kept_rows: np.ndarray  # held out, or with blank cells
    kept: np.ndarray  # (kept rows, landmarks) their whitened kernel
    leave_out: sparse.csr_array | None  # (kept rows, kept rows): the blocks inverse(I - H[g, g])
    secret: int | None  # as in `Basis`

    def solve(self, data: TrainingData, columns: np.ndarray, device: str) -> Solution:
        split, targets = data.split, data.targets.select(columns)
        outputs, owners = data.targets.schema.outputs(columns), targets.schema.owners
        kept, trained = tensor(self.kept, device), split.trainable[self.kept_rows]
        unknown = targets.unknown[self.kept_rows].toarray() & trained[:, None]
        # After the labels come ones for `restore_means`: whole, then with each target's blanks.
        partial = np.flatnonzero(unknown.any(0))
        ones = np.zeros(len(columns), int)
        ones[partial] = 1 + np.arange(len(partial))
        blank = np.hstack([unknown[:, owners], np.zeros((len(kept), 1), bool), unknown[:, partial]])
        missing = tensor(unknown[:, partial], device).float()
        truth = torch.hstack([_truth(targets, self.kept_rows, device), 1 - missing])
        sums = tensor(self.sums[np.append(outputs, -1)], device).T
        sums = torch.hstack([sums, sums[:, -1:] - kept.T @ missing])
        weights, values = self._fit(sums, truth, blank, split)
        weights, values = weights[:, : len(outputs)], values[split.scored[self.kept_rows]]
        counts = targets.take(np.flatnonzero(split.trainable)).counts()
        if self.secret is not None:
            weights = weights + self._noise(outputs, counts / split.trainable.sum(), device)
        if self.whitener is not None:
            whitener = tensor(self.whitener, device)
            weights = torch.linalg.solve_triangular(whitener.mT, weights, upper=True)
        held_out, totals = values[:, : len(outputs)], values[:, len(outputs) + ones[owners]]
        if (split.scored & split.trainable).any():
            together = split.fold if self.leave_out is None else split.group
            held_out = restore_means(held_out, totals, targets, split, together)
        if self.whitener is None:
            # The linear weights of a label that one row has would be a list of that row's words.
            common = tensor(counts >= FEWEST_HOLDERS, device)
            weights, held_out = weights * common, held_out * common
        return Solution(weights, held_out)

    def _noise(self, outputs: np.ndarray, shares: np.ndarray, device: str) -> Tensor:
        """For the weights. Without it, those of many labels are equations that fix the rows."""
        factor = tensor(self.factors[-1], device)
        randoms = (np.random.default_rng([self.secret or 0, output]) for output in outputs)
        draws = np.stack([random.standard_normal(len(factor), np.float32) for random in randoms])
        draws *= WEIGHT_NOISE * np.sqrt(shares * (1 - shares))[:, None]
        return torch.linalg.solve_triangular(factor.mT, tensor(draws, device).T, upper=True)

    def _fit(
        self, sums: Tensor, truth: Tensor, blank: np.ndarray, split: Split
    ) -> tuple[Tensor, Tensor]:
        """The weights from all rows, and the values of the kept rows that are held out."""
        device = str(sums.device)
        kept, values = tensor(self.kept, device), torch.zeros_like(truth)
        for fold, stored in enumerate(self.factors):
            is_final = fold == len(self.factors) - 1
            out = (~split.trainable if is_final else split.fold == fold)[self.kept_rows]
            factor, held = tensor(stored, device), kept[out]
            weights = solve_factored(factor, sums if is_final else sums - held.T @ truth[out])
            _leave_out_blanks(weights, factor, kept, blank & ~out[:, None])
            values[out] = product(held, weights.T)
        if self.leave_out is not None:
            residuals = (truth - product(kept, weights.T)).cpu().numpy()
            values = truth - tensor(self.leave_out @ residuals, device)
        return weights, values


def restore_means(
    values: Tensor, totals: Tensor, targets: Targets, split: Split, together: np.ndarray
) -> Tensor:
    """Held-out `values`, as if leaving rows out had not moved each label's mean.

    A value is a weighted sum of the other rows' labels, and `totals` are the sums of those
    weights. Leaving out a row with a label lowers the label's mean, and so the row's own value:
    on noise, such rows would rank last. `together` numbers the rows that are left out at once.
    """
    numbers, places = np.unique(together[split.scored], return_inverse=True)
    rows = np.flatnonzero(np.isin(together, numbers) & split.trainable)
    cells = (np.searchsorted(numbers, together[rows]), rows)
    left_out = sparse.csr_array((np.ones(len(rows), "f4"), cells), (len(numbers), len(together)))
    # The last row stands for all training rows.
    sets = sparse.vstack([left_out, sparse.csr_array(split.trainable[None], dtype="f4")], "csr")
    counts = (sets @ targets.positives).toarray()
    known = (sets.sum(1)[:, None] - (sets @ targets.unknown).toarray())[:, targets.schema.owners]
    mean = counts[-1] / known[-1].clip(1)
    shifts = mean - (counts[-1] - counts[:-1]) / (known[-1] - known[:-1]).clip(1)
    values = values + totals * tensor(shifts[places], str(values.device))
    lowest, highest = values.aminmax(dim=0)
    return torch.where(highest - lowest < ROUNDING * highest.abs(), highest, values)


def _leave_out_blanks(weights: Tensor, factor: Tensor, kept: Tensor, blank: np.ndarray) -> None:
    """Correct `weights`, which were fitted with zeros in the blank cells.

    A cell that holds the model's own value adds nothing to the loss, as if it were left out.
    Those values solve a linear system, here by conjugate gradients for all outputs at once.
    """
    rows, outputs = np.flatnonzero(blank.any(1)), np.flatnonzero(blank.any(0))
    if not len(rows):
        return
    features = kept if len(rows) == len(kept) else kept[rows]
    mask = tensor(blank[rows][:, outputs], str(kept.device))
    residual = (features @ weights[:, outputs]) * mask
    direction, size = residual.clone(), residual.square().sum(0)
    small = 1e-8 * size + 1e-20
    for _ in range(IMPUTATION_STEPS):
        active = size > small
        if not active.any():
            break
        change = solve_factored(factor, features.T @ direction)
        effect = direction - (features @ change) * mask
        step = torch.where(active, size / (direction * effect).sum(0).clamp(min=1e-30), 0)
        weights[:, outputs] += step * change
        residual -= step * effect
        size, before = residual.square().sum(0), size
        direction = residual + torch.where(active, size / before, 0) * direction
