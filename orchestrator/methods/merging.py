"""From the scores of units to one score for each output. Only units that hold a target count."""

from collections.abc import Iterable, Sequence

import numpy as np

from labelfleet.orchestrator.methods.plan import Merge
from labelfleet.orchestrator.scoring.classes import class_argmax, class_normalize
from labelfleet.workers.targets import Schema


def merge_scores(
    merge: Merge, schema: Schema, columns: Sequence[np.ndarray], scores: Iterable[np.ndarray]
) -> np.ndarray:
    """(rows, outputs) from each unit's targets and its (rows, its outputs) scores.

    A merged score passes a threshold when any unit's does (indicator), when their mean does
    (average), or when most do (majority). A vote counts the units' own decisions, and their mean
    score as one more, which breaks ties.
    """
    if merge == "joint":  # the units have no scores of their own
        return np.zeros((0, 0), np.float32)
    outputs = [schema.outputs(targets) for targets in columns]
    holders = np.bincount(np.concatenate(outputs), minlength=schema.n_outputs)
    if merge == "majority" and holders.max() > 1:
        merged = _majority(outputs, scores, holders)
    else:
        merged = np.zeros((0, 0), np.float32)
        for targets, places, unit in zip(columns, outputs, scores, strict=True):
            if not merged.size:
                merged = np.zeros((schema.n_outputs, len(unit)), np.float32)
            if merge == "indicator":
                merged[places] = np.maximum(merged[places], unit.T)
                continue
            count = holders[places].astype(np.float32)
            if merge == "vote":
                votes = unit > 0.5 if schema.is_tags else class_argmax(unit, schema.select(targets))
                merged[places] += ((votes + unit / count) / (count + 1)).T
            else:
                merged[places] += (unit / count).T
    merged = np.ascontiguousarray(merged.T)
    return merged if schema.is_tags else class_normalize(merged, schema)


def _majority(
    outputs: Sequence[np.ndarray], scores: Iterable[np.ndarray], holders: np.ndarray
) -> np.ndarray:
    starts = np.cumsum(holders) - holders
    filled, stacked = starts.copy(), np.zeros((0, 0), np.float32)
    for places, unit in zip(outputs, scores, strict=True):
        if not stacked.size:
            stacked = np.zeros((holders.sum(), len(unit)), np.float32)
        stacked[filled[places]] = unit.T
        filled[places] += 1
    merged = np.zeros((len(holders), stacked.shape[1]), np.float32)
    for count in np.unique(holders):
        places = np.flatnonzero(holders == count)
        # More than half the scores are at least the lower median.
        merged[places] = np.sort(stacked[starts[places, None] + np.arange(count)], 1)[
            :, (count - 1) // 2
        ]
    return merged
