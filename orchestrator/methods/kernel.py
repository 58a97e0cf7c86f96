"""Label clusters with the kernel head."""

from typing import Any

from labelfleet.orchestrator.methods.clusters import CORE_FLOPS, LabelClusters, check_model_bytes
from labelfleet.orchestrator.methods.plan import OUT_OF_FOLD_ROWS
from labelfleet.workers.targets import Targets
from labelfleet.workers.units import Learner


class KernelClusters(LabelClusters):
    def learner(self, estimator: Any = None) -> Learner:
        from labelfleet.workers.heads.kernel import KernelHead

        head = self.recipe.head
        return KernelHead(head.landmarks, head.gamma, head.ridge, head.linear)

    def seconds(self, targets: Targets, width: int) -> float:
        side = min(len(targets), self.recipe.head.landmarks)
        return len(targets) * side * (side + targets.schema.n_outputs) / CORE_FLOPS

    def check_memory(self, targets: Targets, width: int) -> None:
        rows, landmarks = len(targets), self.recipe.head.landmarks
        side = rows if rows <= 2 * landmarks else landmarks
        check_model_bytes(12 * side * (targets.schema.n_outputs + side), "head.landmarks")

    def held_out_rows(self, rows: int) -> int:
        head = self.recipe.head
        # Only the exact solution scores held-out rows at no further cost.
        exact = rows <= 2 * head.landmarks and not head.linear
        return rows if exact and not head.blend else OUT_OF_FOLD_ROWS
