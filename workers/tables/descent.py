"""Scoring with trees that are stored as plain arrays."""

import numpy as np

from labelfleet.workers.errors import UserError

DESCENT_PAIRS = 2**16  # (row, tree) pairs that descend at a time


def descend(forest: dict[str, np.ndarray], block: np.ndarray) -> np.ndarray:
    """(rows * trees,) the leaf that each row reaches in each tree."""
    children, values = forest["children"].ravel(), block.ravel()
    reached = np.tile(forest["roots"], len(block))
    pairs = np.flatnonzero(reached >= 0)
    nodes, row_starts = reached[pairs], pairs // len(forest["roots"]) * block.shape[1]
    while len(pairs):
        seen = values.take(row_starts + forest["columns"].take(nodes))
        following = children.take(2 * nodes + (seen > forest["thresholds"].take(nodes)))
        unfinished = np.flatnonzero(following > nodes)  # children come after their parents
        reached[pairs] = following
        pairs, nodes, row_starts = (
            pairs.take(unfinished),
            following.take(unfinished),
            row_starts[unfinished],
        )
    if reached.max() >= 0:
        raise UserError("A stored forest is damaged. Train the run again.")
    return ~reached
