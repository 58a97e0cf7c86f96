"""What a trial does: fit its recipe in its own process, and report its score after each epoch."""

import itertools
import os
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from labelfleet.orchestrator.config.recipe import ImageFeatures, Recipe
from labelfleet.orchestrator.engines import progress
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.engines.experiment import Config, Result
from labelfleet.orchestrator.methods.merging import merge_scores
from labelfleet.orchestrator.methods.partitions import cluster_count
from labelfleet.orchestrator.methods.table import method_of
from labelfleet.orchestrator.pipeline.assessment import assess, in_scope
from labelfleet.orchestrator.pipeline.fitted import Fitted, HeldOut
from labelfleet.orchestrator.pipeline.fitting import Tuning, fit_model
from labelfleet.orchestrator.pipeline.problem import Problem
from labelfleet.orchestrator.workflows.sweeps.recipes import BaseRecipe
from labelfleet.workers.errors import UserError
from labelfleet.workers.features import Features
from labelfleet.workers.targets import Targets
from labelfleet.workers.units import Job, Split, TrainingData, prepare_units

# Clusters that train side by side hold 16 bytes a weight. Past this they train in turn, whole.
MOST_WEIGHTS_SIDE_BY_SIDE = 2**27


@dataclass(frozen=True)
class TrialRunner:
    """Small enough to send to every trial: on Ray, its features are references."""

    base: BaseRecipe
    problem: Problem
    split: Split
    features: dict[tuple[ImageFeatures, int], Features]  # by settings and channel block

    def __call__(self, config: Config, engine: Engine) -> Iterator[Result]:
        start = time.monotonic()
        try:
            for result in self._results(self.base.recipe(config), engine):
                yield result | {"seconds": time.monotonic() - start, "process": os.getpid()}
        except Exception as failure:  # one recipe's failure must not end the others
            kind = "" if isinstance(failure, UserError) else f"{type(failure).__name__}: "
            error = kind + " ".join(str(failure).split())
            yield {"done": True, "error": error, "seconds": time.monotonic() - start}

    def _results(self, recipe: Recipe, engine: Engine) -> Iterator[Result]:
        targets = self.problem.learned_targets(recipe)
        features = self.features[recipe.features, recipe.channel_block]
        split = replace(self.split, refit=False)  # only the winner learns again from all rows
        # Labels that the recipe leaves out count as missed, or leaving out hard ones would win.
        truth = in_scope(self.problem.targets, targets.schema, recipe)
        fitted = yield from fit_trial(recipe, TrainingData(features, targets, split), truth, engine)
        held, metric = fitted.held_out, recipe.metric(targets.schema.is_tags)
        assert held is not None
        scores = _finite(held.scores)
        score, reported = (
            assess(fitted, [scores[rows]].copy, truth.take(held.rows[rows])).metrics[metric]
            for rows in (~held.reported, held.reported)
        )
        yield {"done": True, "score": score, "reported": reported}


def fit_trial(
    recipe: Recipe, data: TrainingData, truth: Targets, engine: Engine
) -> Generator[Result, None, Fitted]:
    """`fit_model`, but a neural head's clusters train side by side, and report each epoch."""
    split, schema, method = data.split, data.targets.schema, method_of(recipe)
    inputs = cluster_count(schema, recipe.clusters) * data.features.row_shape[-1]
    weights = recipe.head.hidden * (inputs + schema.n_outputs)
    if not method.has_epochs or weights > MOST_WEIGHTS_SIDE_BY_SIDE:
        with progress.silenced():
            return fit_model(data.features, data.targets, recipe, engine, rows=split)
    from labelfleet.workers.heads.neural import PackTraining

    head: Any = method.learner()
    plan = method.plan(data, head)
    [(_, shared)] = engine.map(prepare_units, [(head, data, recipe.seed)], 1, gpu=True)
    jobs = [Job(unit, data, shared, engine.device) for unit in plan.units]
    packs = [jobs[start : start + plan.pack] for start in range(0, len(jobs), plan.pack)]
    rows, valid = jobs[0].rows(split.fold != 0), np.flatnonzero(split.tuning)
    trainings = [PackTraining(head, pack, rows, valid, [()] * len(pack)) for pack in packs]
    columns = [unit.columns for unit in plan.units]
    by_epoch = Tuning(recipe, truth, replace(split, scored=split.tuning))
    for epoch in itertools.count(1):
        list(engine.map(_epoch, zip(trainings), len(trainings), gpu=True))
        if not any(training.active for training in trainings):
            break
        best = (history.scores for training in trainings for history in training.histories)
        scores = _finite(merge_scores(plan.merge, schema, columns, best))
        left_out = truth.schema.n_outputs - schema.n_outputs
        yield {"epoch": epoch, "score": by_epoch.measure(np.pad(scores, ((0, 0), (0, left_out))))}
    models = [model for training in trainings for model in training.models()]
    [(_, results)] = engine.map(
        lambda device: head.cross_fit(jobs, lambda *_: models), [()], 1, gpu=True
    )
    scores = _finite(merge_scores(plan.merge, schema, columns, (one.held_out for one in results)))
    tuning = Tuning(recipe, data.targets, split)
    held = HeldOut(np.flatnonzero(split.scored), scores, split.reported[split.scored])
    return Fitted(schema, [], tuning.rule(scores), tuning.counts, tuning.rows, held)


def _epoch(training: Any, *, device: str) -> None:
    if training.active:
        training.epoch()


def _finite(scores: np.ndarray) -> np.ndarray:
    if not np.isfinite(scores.sum()):
        raise UserError("Training diverged: its scores are not numbers.")
    return scores
