"""Rough needs of a fit, known before it starts: memory to refuse it, time to choose an engine."""

import psutil

from orchestrator.config.recipe import Recipe
from orchestrator.methods.partitions import cluster_count
from orchestrator.methods.planning import uses_clusters
from workers.errors import UserError
from workers.targets import Targets

CORE_FLOPS = 6e10
IMAGE_WIDTH = 2000


def fit_seconds(recipe: Recipe, targets: Targets, width: int = IMAGE_WIDTH) -> float:
    """On one core. `width` counts the features of a row that are not zero."""
    rows, outputs, head = len(targets), targets.schema.n_outputs, recipe.head
    if not uses_clusters(recipe):
        from orchestrator.methods.dependent import work_seconds

        return work_seconds(recipe, rows, width, outputs)
    if head.kind == "kernel":
        return rows * min(rows, head.landmarks) * (min(rows, head.landmarks) + outputs) / CORE_FLOPS
    units = cluster_count(targets.schema, recipe.clusters)
    return 6 * head.epochs * rows * head.hidden * (units * min(width, 4000) + outputs) / CORE_FLOPS


def check_memory(recipe: Recipe, targets: Targets, width: int = IMAGE_WIDTH) -> None:
    """The driver gathers every unit's weights, so it must be able to hold them."""
    rows, outputs, head = len(targets), targets.schema.n_outputs, recipe.head
    if not uses_clusters(recipe):
        return
    if head.kind == "kernel":
        side = rows if rows <= 2 * head.landmarks else head.landmarks
        needed, remedy = 4 * side * (3 * outputs + 3 * side), "head.landmarks"
    else:
        units = cluster_count(targets.schema, recipe.clusters)
        needed, remedy = 4 * head.hidden * ((units + 8) * width + outputs), "head.hidden"
    total = psutil.virtual_memory().total
    if needed > total:
        raise UserError(
            f"This model needs about {needed / 1e9:.0f} GB, past the limit of this machine's "
            f"{total / 1e9:.0f} GB of memory. Lower {remedy}, or raise labels.min_count."
        )
