"""One estimator for each method. docs/python.md describes the parameters."""

import numbers
from typing import Any, ClassVar

from labelfleet.orchestrator.workflows.estimators.base import PipelineClassifier
from labelfleet.orchestrator.workflows.estimators.labels import Coding
from labelfleet.workers.errors import UserError


class LabelClusterClassifier(PipelineClassifier):
    """One head for each cluster of labels, with thresholds tuned on held-out rows."""

    _method = "clusters"
    _always_validates = True
    _keys: ClassVar = {
        "head": "head.kind",
        "n_clusters": "clusters.count",
        "strategy": "clusters.strategy",
        "merge": "merge",
        "routing": "clusters.routing",
        "threshold": "threshold",
    }

    def __init__(
        self,
        *,
        head: str = "auto",
        head_params: dict[str, Any] | None = None,
        n_clusters: int | None = None,
        strategy: str = "random",
        merge: str = "average",
        routing: bool | str = "auto",
        threshold: float | None = None,
        optimize: str | None = None,
        engine: str | None = None,
        gpus_per_task: float | None = None,
        random_state: Any = None,
    ) -> None:
        self.head, self.head_params, self.routing = head, head_params, routing
        self.n_clusters, self.strategy, self.merge = n_clusters, strategy, merge
        self.threshold, self.optimize = threshold, optimize
        self.engine, self.gpus_per_task, self.random_state = engine, gpus_per_task, random_state

    def _settings(self, coding: Coding) -> dict[str, Any]:
        if self.head == "conv":
            raise UserError("head='conv' reads the feature maps of images; use train() for it.")
        if self.routing != "auto" and not coding.schema.is_tags:
            raise UserError("routing is for tags, and these targets have classes; leave it out.")
        if self.threshold is not None and not coding.schema.is_tags:
            raise UserError("threshold is for tags, and these targets have classes; leave it out.")
        return {f"head.{name}": value for name, value in (self.head_params or {}).items()}


class _WithBaseModel(PipelineClassifier):
    """`estimator` is a classifier, a name such as "dense", or None for the built-in logistic."""

    def __init__(
        self,
        estimator: Any = None,
        *,
        base_params: dict[str, Any] | None = None,
        optimize: str | None = None,
        engine: str | None = None,
        gpus_per_task: float | None = None,
        random_state: Any = None,
    ) -> None:
        self.estimator, self.base_params, self.optimize = estimator, base_params, optimize
        self.engine, self.gpus_per_task, self.random_state = engine, gpus_per_task, random_state

    def _estimator(self) -> Any:
        return None if isinstance(self.estimator, str) else self.estimator

    def _settings(self, coding: Coding) -> dict[str, Any]:
        if self.base_params and self._estimator() is not None:
            raise UserError("base_params is for a base model given by name; set them on estimator.")
        settings = {f"base.params.{name}": v for name, v in (self.base_params or {}).items()}
        if isinstance(self.estimator, str):
            return settings | {"base.kind": self.estimator}
        return settings | {"base.scale": False}


class BinaryRelevance(_WithBaseModel):
    """One independent classifier for each target."""

    _method = "binary_relevance"


class LabelPowerset(_WithBaseModel):
    """One classifier whose classes are the combinations of answers seen in training."""

    _method = "powerset"


class SuperClassClassifier(_WithBaseModel):
    """A powerset for each group of conditionally dependent targets (Read et al. 2013)."""

    _method = "super_classes"
    _keys: ClassVar = {
        name: f"super_classes.{name}" for name in ("max_size", "max_combinations", "significance")
    }

    def __init__(
        self,
        estimator: Any = None,
        *,
        max_size: int = 6,
        max_combinations: int = 64,
        significance: float = 0.01,
        base_params: dict[str, Any] | None = None,
        optimize: str | None = None,
        engine: str | None = None,
        gpus_per_task: float | None = None,
        random_state: Any = None,
    ) -> None:
        self.max_size, self.max_combinations = max_size, max_combinations
        self.significance = significance
        self.estimator, self.base_params, self.optimize = estimator, base_params, optimize
        self.engine, self.gpus_per_task, self.random_state = engine, gpus_per_task, random_state

    @property
    def groups_(self) -> list[list[int]]:
        """The columns of y in each super-class."""
        return [columns.tolist() for columns in self.model_.members[0].columns]


class ClassifierChainEnsemble(_WithBaseModel):
    """Chains of classifiers, each reading the answers before it, which vote (Read et al. 2011)."""

    _method = "ecc"
    _keys: ClassVar = {
        "n_chains": "chains.count",
        "row_rate": "chains.row_rate",
        "col_rate": "chains.col_rate",
        "chain_inputs": "chains.inputs",
        "input_folds": "chains.folds",
        "vote": "chains.vote",
        "beam": "chains.beam",
    }

    def __init__(
        self,
        estimator: Any = None,
        *,
        n_chains: int = 10,
        row_rate: float = 1.0,
        col_rate: float = 1.0,
        chain_inputs: str = "true_labels",
        input_folds: int = 3,
        vote: str = "majority",
        beam: int = 1,
        order: Any = None,
        base_params: dict[str, Any] | None = None,
        optimize: str | None = None,
        engine: str | None = None,
        gpus_per_task: float | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_chains, self.row_rate, self.col_rate = n_chains, row_rate, col_rate
        self.chain_inputs, self.input_folds = chain_inputs, input_folds
        self.vote, self.beam, self.order = vote, beam, order
        self.estimator, self.base_params, self.optimize = estimator, base_params, optimize
        self.engine, self.gpus_per_task, self.random_state = engine, gpus_per_task, random_state

    @property
    def orders_(self) -> list[list[int]]:
        """The columns of y in each chain's order."""
        return [columns.tolist() for columns in self.model_.members[0].columns]

    def _settings(self, coding: Coding) -> dict[str, Any]:
        order, names = self.order, dict(enumerate(coding.schema.names))
        if order is not None and not isinstance(order, str):
            order = tuple(
                names.get(int(one), str(one)) if isinstance(one, numbers.Integral) else one
                for one in order
            )
        # These are given always: the recipe's own defaults may differ from this class's.
        fixed = {"chains.vote": self.vote, "chains.order": order}
        return super()._settings(coding) | fixed
