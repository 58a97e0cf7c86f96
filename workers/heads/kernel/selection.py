"""The kernel's width and ridge, by leave-one-out error on a sample of the training rows."""

import functools

import numpy as np
import torch

from labelfleet.workers.heads.kernel.algebra import factorize, invert_lower
from labelfleet.workers.heads.kernel.space import Arrays, squared_distances, with_rows
from labelfleet.workers.heads.scaling import tensor
from labelfleet.workers.units import TrainingData

SAMPLE_ROWS = 2000
SAMPLE_OUTPUTS = 256
GAMMAS = tuple(2.0**power for power in range(-4, 7))
RIDGES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
START = (1.0, 0.1)


def choose_settings(
    data: TrainingData,
    space: Arrays,
    fixed: tuple[float | None, float | None],
    most_rows: int,
    seed: int,
    device: str,
) -> tuple[float, float]:
    """(gamma, ridge): a descent on a grid, along whichever of them is not `fixed`."""
    best = (fixed[0] or START[0], fixed[1] or START[1])
    rows = np.flatnonzero(data.split.trainable & ~data.split.reported)
    rows = np.random.default_rng(seed).permutation(rows)
    # One row of each group, so that leaving out a row leaves out its group.
    rows = rows[np.sort(np.unique(data.split.group[rows], return_index=True)[1])]
    rows = np.sort(rows[: min(most_rows, SAMPLE_ROWS)])
    if all(fixed) or len(rows) < 10:
        return best
    block, targets = data.features.take(rows), data.targets.take(rows)
    distances = squared_distances(with_rows(space, block, device), block, device)
    outputs = np.argsort(-targets.counts(), kind="stable")[:SAMPLE_OUTPUTS]
    truth = tensor(targets.positives[:, outputs].toarray(), device).float()
    known = ~tensor(targets.unknown[:, targets.schema.owners[outputs]].toarray(), device)
    truth = torch.where(known, truth, truth.sum(0) / known.sum(0).clamp(min=1))

    @functools.cache
    def error(settings: tuple[float, float]) -> float:
        root = invert_lower(factorize((distances * -settings[0]).exp_(), settings[1]))
        left_out = truth - root.T @ (root @ truth) / root.square().sum(0)[:, None]
        # Calibration will undo values below 0 and above 1, so they are no error.
        return float(((left_out.clamp(0, 1) - truth) * known).square().sum())

    while True:
        gammas = () if fixed[0] else _neighbours(GAMMAS, best[0])
        ridges = () if fixed[1] else _neighbours(RIDGES, best[1])
        near = [best, *((gamma, best[1]) for gamma in gammas), *((best[0], r) for r in ridges)]
        if (lowest := min(near, key=error)) == best:
            return best
        best = lowest


def _neighbours(grid: tuple[float, ...], value: float) -> tuple[float, ...]:
    place = grid.index(value)
    return grid[max(0, place - 1) : place] + grid[place + 1 : place + 2]
