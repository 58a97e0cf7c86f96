"""From a recipe to a learner and its units, whatever the method."""

from typing import Any

import numpy as np

from orchestrator.config.recipe import Recipe
from orchestrator.methods.partitions import partition
from orchestrator.methods.plan import Plan, unit_seed
from workers.features import Features
from workers.targets import Targets
from workers.units import Learner, TrainingData, Unit

# Enough out-of-fold rows for steady thresholds. Each further fold would cost one more fit.
OUT_OF_FOLD_ROWS = 2000


def uses_clusters(recipe: Recipe) -> bool:
    return recipe.method in ("auto", "clusters")


def make_learner(recipe: Recipe, estimator: Any = None) -> Learner:
    # Each method imports its own libraries, which take seconds.
    if not uses_clusters(recipe):
        from orchestrator.methods.dependent import dependent_learner

        return dependent_learner(recipe, estimator)
    head = recipe.head
    if head.kind == "kernel":
        from workers.heads.kernel import KernelHead

        return KernelHead(head.landmarks, head.gamma, head.ridge, head.linear)
    from workers.heads.neural import NeuralHead

    settings = head.model_dump(exclude={"landmarks", "gamma", "ridge", "linear", "blend"})
    if not recipe.reads_maps:
        return NeuralHead(**settings)
    window, stride = recipe.pooling.window, recipe.pooling.stride
    return NeuralHead(**settings, window=window, stride=stride)


def make_plan(recipe: Recipe, data: TrainingData, learner: Learner) -> Plan:
    if not uses_clusters(recipe):
        from orchestrator.methods.dependent import dependent_plan

        return dependent_plan(recipe, data, learner)
    seen = data.targets.take(np.flatnonzero(data.split.trainable & ~data.split.reported))
    clusters = partition(seen, recipe.clusters, recipe.seed)
    units = [Unit(i, columns, unit_seed(recipe.seed, i)) for i, columns in enumerate(clusters)]
    return Plan(learner, units, recipe.merge, recipe.clusters.pack)


def candidates(recipe: Recipe, features: Features, targets: Targets) -> list[dict[str, Any]]:
    """The changes to `recipe` to try; validation keeps the best."""
    if recipe.method != "auto" or features.parts or len(features.row_shape) > 1:
        return [{}]
    from orchestrator.methods.dependent import table_candidates

    return table_candidates(recipe, features, targets)


def wanted_rows(recipe: Recipe, rows: int) -> int:
    """How many held-out scores a method can afford; 0 stands for one fold."""
    if not uses_clusters(recipe):
        return OUT_OF_FOLD_ROWS
    if recipe.head.kind != "kernel":
        return 0
    # Only the exact kernel head scores held-out rows at no further cost.
    exact = rows <= 2 * recipe.head.landmarks and not recipe.head.linear
    return rows if exact and not recipe.head.blend else OUT_OF_FOLD_ROWS
