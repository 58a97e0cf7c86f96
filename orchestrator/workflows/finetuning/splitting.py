"""Which rows are learned from, which choose the epoch, and which are left for `train`."""

from dataclasses import dataclass

import numpy as np

from labelfleet.orchestrator.data.dataset import Images
from labelfleet.orchestrator.features.images.weights import Pretrained
from labelfleet.orchestrator.pipeline.problem import Problem
from labelfleet.orchestrator.pipeline.splitting import (
    FEWEST_GROUPS,
    MOST_SCORED_CELLS,
    MOST_SCORED_ROWS,
    stratified_places,
)
from labelfleet.workers.errors import UserError

VALIDATION_SHARE = 0.1  # of the rows that are seen
MOST_VALIDATION_ROWS = 2000
FEWEST_VALIDATION_GROUPS = 2


@dataclass(frozen=True)
class RowSplit:
    """Row numbers. A group, or the copies of an image, lie in one part."""

    training: np.ndarray
    validation: np.ndarray
    unseen: np.ndarray

    @property
    def seen(self) -> np.ndarray:
        return np.concatenate([self.training, self.validation])


def split_rows(problem: Problem, start: Pretrained, unseen_share: float, seed: int) -> RowSplit:
    """Rows that the backbone `start` has seen already can only be learned from."""
    known = np.array(
        [digest.lower() in start.seen_digests for digest in Images.of(problem.files).digests]
    )
    if problem.named_groups is not None:
        known |= np.isin(problem.named_groups, list(start.seen_groups))
    fresh = np.flatnonzero(~np.isin(problem.rows.groups, problem.rows.groups[known]))
    count, needed = len(np.unique(problem.rows.groups[fresh])), 3 * FEWEST_GROUPS
    if count < needed:
        which = " that --backbone has not seen" if known.any() else ""
        raise UserError(
            f"{problem.data.source} has {count} distinct images or groups{which}; fine-tuning "
            f"needs {needed}. `train` learns from fewer with a frozen backbone."
        )

    def hold_out(rows: np.ndarray, wanted: float, fewest: int) -> np.ndarray:
        places = stratified_places(problem.targets.take(rows), problem.rows.groups[rows], seed)
        groups = int(places.max()) + 1
        taken = int(np.clip(round(groups * wanted / len(rows)), fewest, groups // 2))
        return rows[np.isin(places, (2 * np.arange(taken) + 1) * groups // (2 * taken))]

    size = len(problem.targets)
    limit = max(100, MOST_SCORED_CELLS // problem.targets.schema.n_outputs)
    # `train` would not score more rows than these.
    unseen = hold_out(fresh, min(unseen_share * size, MOST_SCORED_ROWS, limit), FEWEST_GROUPS)
    wanted = min(VALIDATION_SHARE * (size - len(unseen)), MOST_VALIDATION_ROWS, limit)
    validation = hold_out(np.setdiff1d(fresh, unseen), wanted, FEWEST_VALIDATION_GROUPS)
    return RowSplit(
        np.setdiff1d(np.arange(size), np.union1d(unseen, validation)), validation, unseen
    )
