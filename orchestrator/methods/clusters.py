"""Label clusters: one head, and one task, for each. A head imports torch, which takes seconds."""

from typing import Any

import numpy as np
import psutil

from labelfleet.orchestrator.config.recipe import Clusters
from labelfleet.orchestrator.methods.partitions import cluster_count, partition
from labelfleet.orchestrator.methods.plan import Method, Plan, unit_seed
from labelfleet.workers.errors import UserError
from labelfleet.workers.targets import Targets
from labelfleet.workers.units import Learner, TrainingData, Unit

CORE_FLOPS = 6e10


class LabelClusters(Method):
    has_clusters = True

    @property
    def description(self) -> str:
        return f"label clusters with a {self.recipe.head_kind} head"

    def clusters(self, data: TrainingData, settings: Clusters) -> list[np.ndarray]:
        seen = data.targets.take(np.flatnonzero(data.split.trainable & ~data.split.reported))
        return partition(seen, settings, self.recipe.seed)

    def plan(self, data: TrainingData, learner: Learner) -> Plan:
        recipe, clusters = self.recipe, self.clusters(data, self.recipe.clusters)
        units = [Unit(i, columns, unit_seed(recipe.seed, i)) for i, columns in enumerate(clusters)]
        return Plan(learner, units, recipe.merge, recipe.clusters.pack)


class NeuralClusters(LabelClusters):
    has_epochs = True

    def learner(self, estimator: Any = None) -> Learner:
        from labelfleet.workers.heads.neural import NeuralHead

        settings = self.recipe.head.model_dump(include=set(NeuralHead.__dataclass_fields__))
        pooling = self.recipe.pooling.model_dump() if self.recipe.reads_maps else {}
        return NeuralHead(**settings, **pooling)

    def seconds(self, targets: Targets, width: int) -> float:
        head, units = self.recipe.head, cluster_count(targets.schema, self.recipe.clusters)
        weights = head.hidden * (units * min(width, 4000) + targets.schema.n_outputs)
        return 6 * head.epochs * len(targets) * weights / CORE_FLOPS

    def check_memory(self, targets: Targets, width: int) -> None:
        units = cluster_count(targets.schema, self.recipe.clusters)
        neurons = (units + 8) * width + targets.schema.n_outputs
        check_model_bytes(4 * self.recipe.head.hidden * neurons, "head.hidden")

    def held_out_rows(self, rows: int) -> int:
        return 0


def check_model_bytes(needed: int, remedy: str) -> None:
    if needed > (total := psutil.virtual_memory().total):
        raise UserError(
            f"This model needs about {needed / 1e9:.0f} GB, past the limit of this machine's "
            f"{total / 1e9:.0f} GB of memory. Lower {remedy}, or raise labels.min_count."
        )
