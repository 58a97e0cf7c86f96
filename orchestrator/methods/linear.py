"""Label clusters with the linear head, and when they get a router."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.methods.clusters import LabelClusters
from labelfleet.orchestrator.methods.partitions import MOST_CLUSTERS
from labelfleet.orchestrator.methods.plan import Plan, unit_seed
from labelfleet.orchestrator.scoring.cells import MOST_DENSE_TAGS
from labelfleet.workers.features import Features
from labelfleet.workers.heads.linear.head import LinearHead, group_labels
from labelfleet.workers.targets import Targets
from labelfleet.workers.units import Learner, TrainingData, Unit

DEPTH = 100  # scores that a row keeps, unless rows have very many tags
HELD_OUT_ROWS = 1000
# Routing pays once mining among all rows for every label, which is labels times the table's
# entries, passes ROUTED_WORK; or once scoring every label would dominate prediction.
ROUTED_WORK, ROUTED_LABELS = 2e10, 20_000
CLUSTERS_A_TASK = 16  # the router scores rows for so many clusters at the price of one
FLAT_LABELS_A_TASK = 512
# Core-seconds for one label and one entry of a row: when mining, and for a positive row.
MINING_SECONDS, SOLVING_SECONDS = 3e-10, 3e-7
USUAL_ENTRIES = 100  # of a sparse row that the driver does not hold


class LinearClusters(LabelClusters):
    def learner(self, estimator: Any = None) -> Learner:
        return LinearHead(self.recipe.head.cost, self.recipe.clusters.beam)

    def plan_on(self, engine: Engine, handle: Any, data: TrainingData, learner: Learner) -> Plan:
        assert isinstance(learner, LinearHead)
        targets, clusters, seed = data.targets, self.recipe.clusters, self.recipe.seed
        labels, depth = len(targets.schema.names), self.cells_a_row(targets)
        learner = replace(learner, depth=depth if depth < targets.schema.n_outputs else 0)
        if size := self._cluster_labels(targets, _entries_a_row(data.features)):
            learner = replace(learner, cluster_labels=size)
            count = self._tasks(labels, size * CLUSTERS_A_TASK)
            [(_, parts)] = engine.map(group_labels, [(handle, count, seed)], 1, False)
        else:
            count = self._tasks(labels, FLAT_LABELS_A_TASK)
            parts = _disjoint(self.clusters(data, clusters.model_copy(update={"count": count})))
        units = [Unit(i, np.sort(part), unit_seed(seed, i)) for i, part in enumerate(parts)]
        return Plan(learner, units, "joint", clusters.pack)

    def _tasks(self, labels: int, labels_a_task: int) -> int:
        clusters = self.recipe.clusters
        usual = int(np.clip(round(labels / labels_a_task), 2, 2 * MOST_CLUSTERS))
        return 1 if clusters.strategy == "none" else min(labels, clusters.count or usual)

    def _cluster_labels(self, targets: Targets, entries: float) -> int:
        """The size of the router's clusters, which balances the two levels; 0 for no router."""
        labels, routing = targets.schema.n_outputs, self.recipe.clusters.routing
        if routing == "auto":
            work = labels * len(targets) * entries
            routing = labels > ROUTED_LABELS or (labels > MOST_DENSE_TAGS and work > ROUTED_WORK)
        return max(2, round(0.6 * labels**0.5)) if routing and targets.schema.is_tags else 0

    def cells_a_row(self, targets: Targets) -> int:
        outputs = targets.schema.n_outputs
        if not targets.schema.is_tags or outputs <= MOST_DENSE_TAGS:
            return outputs
        return min(
            outputs, max(DEPTH, 3 * int(np.quantile(np.diff(targets.positives.indptr), 0.95)))
        )

    def seconds(self, targets: Targets, width: int) -> float:
        outputs, size = targets.schema.n_outputs, self._cluster_labels(targets, width)
        mined = outputs / size + 10 * size if size else outputs
        solved = targets.positives.nnz * (2 if size else 1)
        return width * (MINING_SECONDS * mined * len(targets) + SOLVING_SECONDS * solved)

    def check_memory(self, targets: Targets, width: int) -> None:
        """The weights are sparse, and about as large as the rows."""

    def held_out_rows(self, rows: int) -> int:
        return HELD_OUT_ROWS


def _disjoint(clusters: list[np.ndarray]) -> list[np.ndarray]:
    """A label would get the same weights in each redundant cluster, so only the first keeps it."""
    labels, firsts = np.unique(np.concatenate(clusters), return_index=True)
    owners = np.searchsorted(np.cumsum(list(map(len, clusters))), firsts, side="right")
    return [labels[owners == owner] for owner in np.unique(owners)]


def _entries_a_row(features: Features) -> float:
    if not features.is_sparse:
        return features.row_shape[0]
    if features.name:
        return min(USUAL_ENTRIES, features.row_shape[0])
    return sparse.csr_array(features.shard(0)).nnz / features.sizes[0]
