"""The ranges outside which a recipe's number would overflow or exhaust memory.

They are apart from the recipe's types because they hold only for new training: a stored run opens
with whatever values it was trained with.
"""

from functools import reduce

from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.workers.errors import Option, UserError

LARGEST_COUNT = 10**9
RANGES: dict[str, tuple[float, float]] = {
    "clusters.copies": (1, 100),
    "clusters.count": (1, 10_000),
    "clusters.pack": (1, 10_000),
    "head.batch_size": (1, LARGEST_COUNT),
    "head.epochs": (1, LARGEST_COUNT),
    "head.gamma": (1e-6, 1e4),
    "head.patience": (1, LARGEST_COUNT),
    "head.ridge": (0.001, 1e6),
    "labels.count": (1, LARGEST_COUNT),
    "labels.min_count": (0, LARGEST_COUNT),
    "pooling.stride": (1, 65_536),
    "pooling.window": (1, 65_536),
    "super_classes.max_combinations": (2, LARGEST_COUNT),
    "super_classes.max_size": (1, LARGEST_COUNT),
    "validation.fraction": (0.001, 0.5),
}


def check_ranges(recipe: Recipe) -> None:
    for key, (low, high) in RANGES.items():
        value = reduce(getattr, key.split("."), recipe)
        if isinstance(value, int | float) and not low <= value <= high:
            raise UserError(
                Option(key), f" cannot be {value}: it must lie from {low:,} to {high:,}."
            )
