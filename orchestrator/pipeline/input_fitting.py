"""From a problem's inputs to a model: its backbones, their features, the fit, the labels' names."""

import logging
from dataclasses import replace

from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.features.featurizer import Featurizer
from labelfleet.orchestrator.pipeline.backbone_choice import choose_backbones
from labelfleet.orchestrator.pipeline.dispatch import Store
from labelfleet.orchestrator.pipeline.fitted import Fitted
from labelfleet.orchestrator.pipeline.fitting import Tuning, choose_split, fit_problem
from labelfleet.orchestrator.pipeline.label_names import (
    LabelNames,
    join_names,
    name_vectors,
    text_backbone,
)
from labelfleet.orchestrator.pipeline.problem import Problem
from labelfleet.workers.units import Split, TrainingData

log = logging.getLogger(__name__)


def fit_inputs(
    problem: Problem,
    featurizer: Featurizer,
    recipe: Recipe,
    engine: Engine,
    names: LabelNames,
    store: Store | None = None,
    split: Split | None = None,
) -> tuple[Fitted, Featurizer]:
    """The model, and the featurizer that it reads, which may have fewer backbones."""
    backbones, block = featurizer.backbones, recipe.channel_block
    chooses = backbones and recipe.features.select and len(backbones.backbones) > 1
    if backbones is None or not (chooses or text_backbone(featurizer, recipe) is not None):
        features = featurizer.featurize(problem.files, block, engine)
        return fit_problem(problem, features, recipe, engine, store, split), featurizer
    targets = problem.learned_targets(recipe)
    split = split or choose_split([recipe], targets, problem.rows)
    named = name_vectors(targets, split, featurizer, recipe, names)
    features = featurizer.featurize(problem.files, block, engine)
    if chooses:
        allowed, seen = split.trainable & ~split.reported, problem.rows.seen_by_backbone
        allowed &= True if seen is None else ~seen
        kept = choose_backbones(TrainingData(features, targets, split), allowed, named, engine)
        log.info("Validation keeps %s.", " and ".join(backbones.backbones[n].name for n in kept))
        if len(kept) < len(backbones.backbones):
            featurizer = replace(featurizer, backbones=backbones.only(kept))
            named = name_vectors(targets, split, featurizer, recipe, names)
            features = featurizer.featurize(problem.files, block, engine)
    fitted = fit_problem(problem, features, recipe, engine, store, split)
    tuning = Tuning(recipe, targets, split)
    return join_names(fitted, features, tuning, split, named, engine), featurizer
