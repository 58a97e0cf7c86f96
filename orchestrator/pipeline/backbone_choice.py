"""Which of several backbones to keep, by small fits on rows that are not the reported ones."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.engines import progress
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.pipeline.fitting import Tuning, choose_split, fit_model
from labelfleet.orchestrator.pipeline.label_names import NameVectors, join_names
from labelfleet.orchestrator.pipeline.splitting import RowConstraints
from labelfleet.orchestrator.scoring.cells import dense
from labelfleet.orchestrator.scoring.counts import known_outputs
from labelfleet.workers.features import Features
from labelfleet.workers.targets import Targets
from labelfleet.workers.units import TrainingData

log = logging.getLogger(__name__)

SAMPLE_ROWS, FEWEST_ROWS = 1500, 30


def choose_backbones(
    data: TrainingData, allowed: np.ndarray, named: NameVectors | None, engine: Engine
) -> list[int]:
    """Drop one at a time, while that lowers the held-out error by more than its standard error.

    `allowed` marks the rows that may choose. New labels need the backbone that knows words.
    """
    rows = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(allowed))[:SAMPLE_ROWS])
    kept, groups = list(range(len(data.features.parts))), data.split.group[rows]
    if len(np.unique(groups)) < FEWEST_ROWS:
        return kept
    needed = named.backbone if named and not named.labels.counts.all() else None
    features, targets = engine.share_features(data.features), data.targets.take(rows)
    [sample] = engine.keep(take_rows, [(features, rows)], 1, gpu=False)

    def errors(subsets: list[list[int]]) -> list[np.ndarray]:
        calls = ((sample, targets, groups, named, subset) for subset in subsets)
        with progress.silenced():
            return list(engine.map_in_order(held_out_errors, calls, len(subsets), gpu=True))

    lowest = None
    while len(kept) > 1:
        subsets = [[n for n in kept if n != out] for out in kept if out != needed]
        found = errors(subsets + [kept] * (lowest is None))
        lowest = found.pop() if lowest is None else lowest
        best = int(np.argmin([one.mean() for one in found]))
        gains = lowest - found[best]
        if gains.mean() <= gains.std() / len(gains) ** 0.5:
            break
        kept, lowest = subsets[best], found[best]
    return kept


def take_rows(features: Features, rows: np.ndarray, *, device: str) -> Features:
    return Features.of(features.take(rows)[:, : sum(map(sum, features.parts))], features.parts)


def held_out_errors(
    sample: Features,
    targets: Targets,
    groups: np.ndarray,
    named: NameVectors | None,
    subset: Sequence[int],
    *,
    device: str,
) -> np.ndarray:
    """Each held-out row's squared error, with the kernel head on the backbones `subset`."""
    pieces = np.split(sample.shard(0), np.cumsum(list(map(sum, sample.parts))), axis=1)
    parts = tuple(sample.parts[n] for n in subset)
    features = Features.of(np.hstack([pieces[n] for n in subset]), parts)
    recipe, engine = Recipe(method="clusters"), LocalEngine(0 if device == "cpu" else None, cores=1)
    split = choose_split([recipe], targets, RowConstraints(groups))
    fitted = fit_model(features, targets, recipe, engine, rows=split)
    if named and named.backbone in subset:
        own = replace(named, backbone=list(subset).index(named.backbone))
        fitted = join_names(fitted, features, Tuning(recipe, targets, split), split, own, engine)
    assert fitted.held_out is not None
    truth = targets.take(fitted.held_out.rows)
    wrong = dense(fitted.held_out.scores) - truth.positives.toarray()
    return np.square(wrong * known_outputs(truth)).sum(1)
