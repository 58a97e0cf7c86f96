"""Making the held-out scores of different folds comparable.

A fold that holds many of a tag's rows leaves its model few to learn from, so that model scores the
tag lower than the others do. Pooled, such scores rank worse than chance on noise.
"""

import numpy as np

from labelfleet.workers.units import Job


def with_common_priors(scores: np.ndarray, job: Job) -> np.ndarray:
    """A unit's held-out scores of tags, as if each fold's model had met them equally often."""
    split, targets = job.data.split, job.data.targets.select(job.unit.columns)
    if split.fold.max() < 1 or not targets.schema.is_tags:
        return scores
    counts = []
    for fold in range(split.fold.max() + 1):
        own = targets.take(job.rows(split.fold != fold))
        blanks = np.bincount(own.unknown.indices, minlength=scores.shape[1])
        counts.append((own.counts(), len(own) - blanks - own.counts()))
    present, absent = np.moveaxis(np.array(counts), 1, 0)  # each (folds, tags)
    odds = present.clip(1) / absent.clip(1)
    raised = scores * (odds.mean(0) / odds)[split.fold[split.scored]]
    shifted = raised / (raised + 1 - scores)
    # A chain's or a powerset's own decision stays as it was.
    shifted = np.where((shifted.astype(np.float32) > 0.5) == (scores > 0.5), shifted, scores)
    # If one fold's model never met a tag, its zeros cannot be ranked beside the others' scores.
    unmet = (present.min(0) == 0) | (absent.min(0) == 0)
    shifted[:, unmet] = (present.sum(0) / (present + absent).sum(0).clip(1))[unmet]
    return shifted.astype(np.float32)
