"""What all trials have in common: the rows, their split, and features that are computed once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from labelfleet.orchestrator.config.recipe import ImageFeatures, Recipe
from labelfleet.orchestrator.data.dataset import Dataset
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.features.cache import Cache
from labelfleet.orchestrator.features.featurizer import Featurizer
from labelfleet.orchestrator.pipeline.fitting import choose_split
from labelfleet.orchestrator.pipeline.problem import Problem, rows_seen_by_backbone
from labelfleet.orchestrator.pipeline.splitting import FEWEST_GROUPS
from labelfleet.workers.errors import UserError
from labelfleet.workers.features import Features
from labelfleet.workers.units import Split

# The settings of a backbone pass, and the pooling of the maps if maps are read.
Reading = tuple[ImageFeatures, tuple[int, int] | None]


def reading(recipe: Recipe) -> Reading:
    pooling = (recipe.pooling.window, recipe.pooling.stride)
    return recipe.features, pooling if recipe.reads_maps else None


@dataclass(frozen=True)
class Bench:
    """Small enough to send to every trial: on Ray, its features are references."""

    problem: Problem
    split: Split
    metric: str
    features: dict[Reading, Features]

    @property
    def trial_split(self) -> Split:
        """Only the winner learns once more from all rows."""
        return replace(self.split, refit=False)

    def features_of(self, recipe: Recipe) -> Features:
        return self.features[reading(recipe)]


def common_split(problem: Problem, recipes: Sequence[Recipe]) -> Split:
    """As many folds as the dearest of `recipes` can afford."""
    targets = problem.learned_targets(recipes[0])
    # A row that tuned any trial's backbone is held out for none.
    seen = [
        rows_seen_by_backbone(problem, one)
        for one in {one.features: one for one in recipes}.values()
    ]
    masks = [mask for mask in seen if mask is not None]
    rows = replace(problem.rows, seen_by_backbone=np.logical_or.reduce(masks) if masks else None)
    split = choose_split(list(recipes), targets, rows)
    if not split.tuning.any() or not split.reported.any():
        raise UserError(
            f"{problem.data.source} has too few rows to compare trials on: a sweep must hold out "
            f"at least two, of at least {FEWEST_GROUPS} distinct rows or groups. Use `train`."
        )
    return split


class Sources:
    """The features that some recipes read, before they are computed."""

    def __init__(self, problem: Problem, recipes: Sequence[Recipe], cache: Cache) -> None:
        self.problem = problem
        self.blocks = {reading(recipe): recipe.channel_block for recipe in recipes}
        self.featurizers = {
            settings: Featurizer.load(problem.encoder, settings, cache)
            for settings in dict.fromkeys(recipe.features for recipe in recipes)
        }

    def _blocks(self, settings: ImageFeatures) -> list[int]:
        return sorted({block for (own, _), block in self.blocks.items() if own == settings})

    def seconds(self) -> float:
        return sum(
            max(featurizer.seconds(self.problem.files, block) for block in self._blocks(settings))
            for settings, featurizer in self.featurizers.items()
        )

    def bench(self, split: Split, metric: str, engine: Engine) -> Bench:
        features: dict[Reading, Features] = {}
        for settings, featurizer in self.featurizers.items():
            blocks = self._blocks(settings)
            found = map(
                engine.share_features,
                featurizer.featurize_blocks(self.problem.files, blocks, engine),
            )
            shared = dict(zip(blocks, found, strict=True))
            features |= {key: shared[b] for key, b in self.blocks.items() if key[0] == settings}
        answers = replace(self.problem, data=Dataset("", [], None), files=[], encoder=None)
        return Bench(answers, split, metric, features)
