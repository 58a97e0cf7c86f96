"""Operations on the side-by-side class scores of multi-class targets."""

from itertools import pairwise

import numpy as np

from labelfleet.workers.targets import Schema


def class_argmax(scores: np.ndarray, schema: Schema) -> np.ndarray:
    """(rows, outputs) bool: each target's likeliest class, the first one in a tie."""
    chosen = np.zeros(scores.shape, bool)
    for start, stop in pairwise(schema.offsets):
        chosen[np.arange(len(scores)), start + scores[:, start:stop].argmax(1)] = True
    return chosen


def class_normalize(scores: np.ndarray, schema: Schema) -> np.ndarray:
    """Each target's scores scaled to sum to one."""
    scores = np.maximum(scores, np.float32(1e-30))
    return scores / np.add.reduceat(scores, schema.offsets[:-1], axis=1)[:, schema.owners]
