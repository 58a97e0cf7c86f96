"""The map and the reduce of the landmark solution. Functions that take a device are tasks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse

from labelfleet.workers.heads.kernel.algebra import (
    add_upper_gram,
    factorize,
    inverse_blocks,
    solve_rows,
)
from labelfleet.workers.heads.kernel.space import Arrays, kernel
from labelfleet.workers.heads.kernel.systems import LandmarkSystem
from labelfleet.workers.heads.scaling import sparse_tensor, tensor
from labelfleet.workers.units import TrainingData

BLOCK_ROWS = 2048
LARGEST_LEFT_OUT_GROUP = 256


@dataclass(frozen=True)
class Basis:
    """What turns a row into the inputs of the ridge regression."""

    space: Arrays
    gamma: float
    ridge: float
    whitener: np.ndarray | None  # Cholesky factor of the landmarks' own kernel
    secret: int | None  # seeds the noise on a table's weights; no finished run holds it


@dataclass(frozen=True)
class Sums:
    """Over the inputs of some rows."""

    gram: np.ndarray  # (inputs, inputs), the upper triangle
    by_output: np.ndarray  # (outputs + 1, inputs) of the rows with each label, then of all rows
    kept: list[tuple[np.ndarray, np.ndarray]]  # blocks of the rows to keep, with their inputs


def rows_to_keep(data: TrainingData) -> np.ndarray:
    """(rows,) True for the rows that are held out or have blank cells."""
    split = data.split
    special = (split.fold >= 0) | (np.diff(data.targets.unknown.indptr) > 0)
    return np.asarray(special & split.trainable | split.scored)


def count_folds(data: TrainingData) -> int:
    """How many folds need a factorization of their own."""
    split = data.split
    if not (split.scored & split.trainable).any():
        return 0
    largest = np.bincount(split.group[split.fold >= 0]).max()
    has_closed_form = not data.targets.unknown.nnz and largest <= LARGEST_LEFT_OUT_GROUP
    return 0 if has_closed_form else int(split.fold.max()) + 1


def sum_rows(
    data: TrainingData, basis: Basis, span: slice, earlier: Sums | None, *, device: str
) -> Sums:
    """The sums over the rows of `span`, added to the `earlier` ones."""
    split, keep, kept = data.split, rows_to_keep(data), []
    whitener = None if basis.whitener is None else tensor(basis.whitener, device).contiguous()
    size = len(basis.space["linear_columns"]) + 1 if whitener is None else len(whitener)
    gram = torch.zeros(size, size, device=device)
    by_output = torch.zeros(data.targets.schema.n_outputs + 1, size, device=device)
    wanted = span.start + np.flatnonzero((split.trainable | split.scored)[span])
    for rows, block in data.features.blocks(wanted, BLOCK_ROWS):
        inputs = kernel(basis.space, basis.gamma, block, device)
        if whitener is not None:
            inputs = solve_rows(whitener, inputs)
        kept.append((rows[keep[rows]], inputs[keep[rows]].cpu().numpy()))
        if not (trained := split.trainable[rows]).all():
            inputs, rows = inputs[trained], rows[trained]
        add_upper_gram(gram, inputs, 1)
        by_output[-1] += inputs.sum(0)
        labels = sparse.csr_array(data.targets.positives[rows].T, dtype=np.float32)
        if len(present := np.flatnonzero(np.diff(labels.indptr))):
            sums = sparse_tensor(labels[present], device) @ inputs
            by_output.index_add_(0, tensor(present, device), sums)
    if earlier is not None:
        gram += tensor(earlier.gram, device)
        by_output += tensor(earlier.by_output, device)
        kept += earlier.kept
    return Sums(gram.cpu().numpy(), by_output.cpu().numpy(), kept)


def add_sums(*parts: Sums, device: str) -> Sums:
    grams, by_outputs = [one.gram for one in parts], [one.by_output for one in parts]
    return Sums(_total(grams), _total(by_outputs), [block for one in parts for block in one.kept])


def factorize_sums(
    data: TrainingData, basis: Basis, fold: int | None, *parts: Sums, device: str
) -> np.ndarray:
    """The Cholesky factor of the normal equations, without the rows of `fold`."""
    split, ridge = data.split, basis.ridge
    gram = tensor(parts[0].gram, device).clone()
    for part in parts[1:]:
        gram += tensor(part.gram, device)
    if basis.whitener is not None:
        ridge += extra_ridge(1 - float(gram.trace()) / int(split.trainable.sum()))
    if fold is not None:
        rows, kept = _kept(parts)
        add_upper_gram(gram, tensor(kept[split.fold[rows] == fold], device), -1)
    return factorize(gram, ridge).cpu().numpy()


def extra_ridge(lost: float) -> float:
    """For the share of a row that the landmarks cannot express, which acts as noise.

    A small share lies mostly in a few outlying rows, and so counts for less.
    """
    return lost * min(0.6, 2 * lost)


def build_system(
    data: TrainingData, basis: Basis, parts: Sequence[Sums], factors: list[np.ndarray], device: str
) -> LandmarkSystem:
    split, (rows, kept), leave_out = data.split, _kept(parts), None
    if len(factors) == 1 and (split.scored & split.trainable).any():
        root = solve_rows(tensor(factors[0], device).contiguous(), tensor(kept, device).clone())
        leave_out = inverse_blocks(root, split.group[rows], complement=True)
    by_output = _total([one.by_output for one in parts])
    return LandmarkSystem(basis.whitener, factors, by_output, rows, kept, leave_out, basis.secret)


def _total(arrays: list[np.ndarray]) -> np.ndarray:
    return sum(arrays[1:], arrays[0])


def _kept(parts: Sequence[Sums]) -> tuple[np.ndarray, np.ndarray]:
    """The kept rows in order, and their inputs."""
    blocks = [block for one in parts for block in one.kept]
    rows, inputs = zip(*sorted(blocks, key=lambda block: block[0][:1].tolist()), strict=True)
    return np.concatenate(rows), np.concatenate(inputs)
