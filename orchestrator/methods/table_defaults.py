"""What `method: auto` tries on a table. The best on the tuning rows is kept."""

from typing import Any

from orchestrator.config.recipe import Recipe
from workers.features import Features
from workers.targets import Targets

FOREST_WORK = 4e8  # trees x rows x sqrt(features) x models; about ten core-seconds a fit
FEWEST_TREES, MOST_TREES = 40, 300
MOST_COMBINATIONS = 1000


def table_candidates(recipe: Recipe, features: Features, targets: Targets) -> list[dict[str, Any]]:
    """Overrides of `recipe`: the kernel head, and forests where they are affordable."""
    return [{"method": "clusters"}]
