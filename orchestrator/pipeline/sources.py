"""Photos, text and other columns as separate sources, each learned by the method that suits it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.methods.boosting import suits_boosting
from labelfleet.orchestrator.scoring.cells import MOST_DENSE_TAGS, dense
from labelfleet.workers.features import Features, Matrix
from labelfleet.workers.targets import Targets


@dataclass(frozen=True)
class Source:
    name: str
    columns: np.ndarray  # of the features
    changes: dict[str, Any]  # to the recipe

    def select(self, features: Features, engine: Engine) -> Features:
        """Its own features, cut out where the shards lie."""
        is_sparse = self.name == "text" or (self.name == "columns" and features.is_sparse)
        count, shared = len(features.sizes), engine.share_features(features)
        calls = ((shared, index, self.columns, is_sparse) for index in range(count))
        shards = list(engine.keep(select_columns, calls, count, gpu=False))
        own = features.of_columns(self.columns, shards, engine.fetch)
        return replace(own, is_sparse=is_sparse, name=own.name and f"{own.name} {self.name}")


def find_sources(recipe: Recipe, features: Features, targets: Targets) -> list[Source]:
    """None, unless there are several. The first is the one whose method sets the split."""

    def columns(*kinds: str) -> np.ndarray:
        spans = [np.arange(*ends) for kind, *ends in features.column_blocks if kind in kinds]
        return np.concatenate([np.zeros(0, int), *spans])

    # The scores of thousands of tags stay sparse only if one head reads the table.
    many = targets.schema.n_outputs > MOST_DENSE_TAGS and not features.kinds & {
        "image",
        "sentences",
    }
    if recipe.method not in ("auto", "clusters") or many or features.kinds <= {"columns", "codes"}:
        return []
    single, table = {"head.blend": False}, columns("columns", "codes", "text")
    others = Source("columns", columns("columns", "codes"), single | {"method": "clusters"})
    if recipe.method == "auto" and suits_boosting(features.of_columns(table, [], None), targets):
        # The trees read the telling words too, which may matter only beside another column.
        others = Source("columns", table, single | {"method": "boosting"})
    sources = [
        Source("photos", columns("image"), {}),
        Source("text", columns("text"), single),
        Source("sentence vectors", columns("sentences"), single | {"method": "clusters"}),
    ]
    found = [source for source in (*sources, others) if len(source.columns)]
    return found if len(found) > 1 else []


def select_columns(
    features: Features, shard: int, columns: np.ndarray, is_sparse: bool, *, device: str
) -> Matrix:
    own = features.shard(shard)[:, columns[0] : columns[-1] + 1]
    if is_sparse:
        return sparse.csr_array(own.astype(np.float32))
    return np.ascontiguousarray(dense(own))
