"""Boosted trees, with one task for each cluster of labels."""

from typing import Any

import numpy as np

from labelfleet.orchestrator.methods.partitions import MOST_CLUSTERS
from labelfleet.orchestrator.methods.plan import Method, Plan, unit_seed
from labelfleet.workers.errors import UserError
from labelfleet.workers.features import Features
from labelfleet.workers.tables.boosting import MOST_ROWS, BoostedTrees, narrow_width
from labelfleet.workers.targets import Targets
from labelfleet.workers.units import Learner, TrainingData, Unit

OUTPUTS_A_CLUSTER = 10  # enough to repay binning the features
MOST_OUTPUTS, MOST_FEATURES = 4096, 4096
# Where `method: auto` tries them: up to so many outputs, and outputs x features.
AFFORDABLE_OUTPUTS, AFFORDABLE_CELLS, FEWEST_ROWS = 512, 50_000, 200


class Boosting(Method):
    has_clusters = True

    @property
    def description(self) -> str:
        return "boosted trees"

    def learner(self, estimator: Any = None) -> Learner:
        return BoostedTrees()

    def plan(self, data: TrainingData, learner: Learner) -> Plan:
        schema, width = data.targets.schema, narrow_width(data.features)
        if schema.n_outputs > MOST_OUTPUTS or width > MOST_FEATURES:
            raise UserError(
                f"method=boosting takes at most {MOST_OUTPUTS:,} labels or classes and "
                f"{MOST_FEATURES:,} features, and this data has {schema.n_outputs:,} and "
                f"{width:,}. Set method=clusters."
            )
        count = min(len(schema.names), MOST_CLUSTERS, max(2, schema.n_outputs // OUTPUTS_A_CLUSTER))
        clusters = [np.arange(first, len(schema.names), count) for first in range(count)]
        units = [Unit(i, own, unit_seed(self.recipe.seed, i)) for i, own in enumerate(clusters)]
        return Plan(learner, units, "average")

    def seconds(self, targets: Targets, width: int) -> float:
        rows = min(len(targets), MOST_ROWS)
        return targets.schema.n_outputs * (0.02 + 2e-7 * rows * min(width, 100))


def suits_boosting(features: Features, targets: Targets) -> bool:
    """Whether boosted trees are worth trying: on a table that is more than words."""
    outputs, width = targets.schema.n_outputs, narrow_width(features)
    if features.parts or features.kinds == {"text"} or (features.is_sparse and not features.kinds):
        return False
    affordable = outputs <= AFFORDABLE_OUTPUTS and outputs * width <= AFFORDABLE_CELLS
    return affordable and width <= MOST_FEATURES and len(targets) >= FEWEST_ROWS
