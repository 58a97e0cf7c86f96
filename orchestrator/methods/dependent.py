"""Plans of the methods made of base models: binary relevance, powersets and chains."""

import logging
from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np

from labelfleet.orchestrator.config.chains import Chains
from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.methods.base_models import MEASURE_DISTANCES, base_model
from labelfleet.orchestrator.methods.plan import Method, Plan, unit_seed
from labelfleet.orchestrator.methods.super_classes import find_groups, measure_dependence
from labelfleet.workers.chains.learners import (
    BaseLearner,
    ChainLearner,
    PowersetLearner,
    number_rows,
)
from labelfleet.workers.chains.logistic import BATCH_LINKS, Logistic
from labelfleet.workers.errors import UserError
from labelfleet.workers.targets import UNKNOWN, Schema, Targets
from labelfleet.workers.units import Learner, TrainingData, Unit

MOST_LINKED_OUTPUTS = 4096  # chains and super-classes cost the square of this
MOST_COMBINATIONS = 4096
MOST_SOFTMAX_CELLS = 2**26  # rows x classes of one multi-class logistic regression
MOST_WEIGHTS = 2**30
MOST_INDEPENDENT_UNITS = 64
WARM_FROM_CHAINS = 4  # fewer do not repay the common start

logger = logging.getLogger(__name__)


class WithBaseModel(Method):
    @property
    def description(self) -> str:
        return f"{self.recipe.method} of {self.recipe.base.kind}"

    def _common(self, estimator: Any) -> dict[str, Any]:
        """The settings that every learner of a base model takes."""
        base, scale = self.recipe.base, self.recipe.base.scale
        if scale is None and estimator is None and base.kind in MEASURE_DISTANCES:
            scale = True
        firm = self.recipe.optimize == "exact_match"
        return {"base": base_model(base, estimator), "scale": scale, "firm": firm}

    def plan(self, data: TrainingData, learner: Learner) -> Plan:
        assert isinstance(learner, BaseLearner)
        _check_size(self.recipe, data, learner)
        return self._plan(data, learner)

    @abstractmethod
    def _plan(self, data: TrainingData, learner: BaseLearner) -> Plan: ...

    def _of_groups(self, learner: Learner, groups: list[np.ndarray]) -> Plan:
        units = [Unit(i, group, unit_seed(self.recipe.seed, i)) for i, group in enumerate(groups)]
        return Plan(learner, units, "average")

    def seconds(self, targets: Targets, width: int) -> float:
        models = self.recipe.chains.count if self.recipe.method == "ecc" else 1
        cells = models * len(targets) * targets.schema.n_outputs
        if self.recipe.base.kind == "logistic":
            return cells * (4e-7 + 2e-9 * width)
        return cells * 2e-5 * width**0.5


class BinaryRelevance(WithBaseModel):
    def learner(self, estimator: Any = None) -> Learner:
        return ChainLearner(**self._common(estimator), inputs="none")

    def _plan(self, data: TrainingData, learner: BaseLearner) -> Plan:
        size = len(data.targets.schema.names)
        batched = isinstance(learner.base, Logistic) and data.targets.schema.is_tags
        count = -(-size // BATCH_LINKS) if batched else min(size, MOST_INDEPENDENT_UNITS)
        return self._of_groups(learner, np.array_split(np.arange(size), count))


class Powerset(WithBaseModel):
    def learner(self, estimator: Any = None) -> Learner:
        return PowersetLearner(**self._common(estimator))

    def _plan(self, data: TrainingData, learner: BaseLearner) -> Plan:
        return self._of_groups(learner, [np.arange(len(data.targets.schema.names))])


class SuperClasses(Powerset):
    def _plan(self, data: TrainingData, learner: BaseLearner) -> Plan:
        return self.plan_on(LocalEngine(), data, data, learner)

    def plan_on(self, engine: Engine, handle: Any, data: TrainingData, learner: Learner) -> Plan:
        assert isinstance(learner, BaseLearner)
        _check_size(self.recipe, data, learner)
        call = (handle, learner, self.recipe.seed)
        [(_, strength)] = engine.map(measure_dependence, [call], 1, gpu=False)
        return self._of_groups(learner, find_groups(data, strength, self.recipe.super_classes))


class Chain(WithBaseModel):
    """One chain, or an ensemble of them."""

    def learner(self, estimator: Any = None) -> Learner:
        chains = self.recipe.chains
        warm = self.recipe.method == "ecc" and chains.count >= WARM_FROM_CHAINS
        own = chains.model_dump(include={"inputs", "folds", "beam"})
        return ChainLearner(**self._common(estimator), warm=warm, **own)

    def _plan(self, data: TrainingData, learner: BaseLearner) -> Plan:
        return _chain_plan(self.recipe, data, learner)


def _chain_plan(recipe: Recipe, data: TrainingData, learner: Learner) -> Plan:
    chains, is_ensemble = recipe.chains, recipe.method == "ecc"
    trainable = np.flatnonzero(data.split.trainable)
    features = np.arange(data.features.row_shape[0])
    units = []
    for index in range(chains.count if is_ensemble else 1):
        seed = unit_seed(recipe.seed, index)
        random = np.random.default_rng(seed)
        unit = Unit(index, _order(chains, is_ensemble, data.targets.schema, random), seed)
        if is_ensemble:
            rows = _sample(trainable, chains.row_rate, random)
            # Every fold must leave the chain something to learn from.
            if rows is not None and np.ptp(data.split.fold[rows]) == 0 <= data.split.fold[rows[0]]:
                others = trainable[data.split.fold[trainable] != data.split.fold[rows[0]]]
                rows = np.union1d(rows, random.choice(others, 1))
            columns = _sample(features, chains.col_rate, random)
            unit = replace(unit, rows=rows, feature_columns=columns)
        units.append(unit)
    return Plan(
        learner, units, "vote" if len(units) > 1 and chains.vote == "majority" else "average"
    )


def _order(
    chains: Chains, is_ensemble: bool, schema: Schema, random: np.random.Generator
) -> np.ndarray:
    order = chains.order or ("random" if is_ensemble else "given")
    if order == "random":
        return random.permutation(len(schema.names))
    if order == "given":
        return np.arange(len(schema.names))
    places = {name: place for place, name in enumerate(schema.names)}
    if sorted(order) != sorted(places):
        faults = [f"{name!r} is no target" for name in order if name not in places]
        faults += [f"{name!r} is missing" for name in places if name not in order]
        fault = faults[0] if faults else "one stands twice"
        raise UserError(f"A chain's order must name each target once, but {fault}.")
    return np.array([places[name] for name in order])


def _sample(items: np.ndarray, rate: float, random: np.random.Generator) -> np.ndarray | None:
    """A sorted sample without replacement, or None for all."""
    count = max(1, round(rate * len(items)))
    return None if count == len(items) else np.sort(random.choice(items, count, replace=False))


def _check_size(recipe: Recipe, data: TrainingData, learner: BaseLearner) -> None:
    schema, method = data.targets.schema, recipe.method
    outputs, classes = schema.n_outputs, int(schema.widths.max())
    if method == "powerset":
        outputs = classes = _count_combinations(data)
    elif method != "binary_relevance" and outputs > MOST_LINKED_OUTPUTS:
        raise UserError(
            f"method={method} takes at most {MOST_LINKED_OUTPUTS:,} labels or classes, and this "
            f"data has {outputs:,}. Set method=clusters."
        )
    if not isinstance(learner.base, Logistic):
        return
    if classes * len(data.targets) > MOST_SOFTMAX_CELLS:
        raise UserError(
            f"{len(data.targets):,} rows of {classes:,} classes are too many for one logistic "
            f"regression (at most {MOST_SOFTMAX_CELLS:,} rows x classes). Set method=clusters."
        )
    models = recipe.chains.count if method == "ecc" else 1
    inputs = data.features.row_shape[0] + (outputs if method in ("chain", "ecc") else 0)
    if models * inputs * outputs > MOST_WEIGHTS:
        raise UserError(
            f"method={method} would hold {models * inputs * outputs:,} weights, and the limit is "
            f"{MOST_WEIGHTS:,}. Use fewer features, labels or chains, or set method=clusters."
        )


def _count_combinations(data: TrainingData) -> int:
    firsts, numbers = number_rows(data.targets.take(np.flatnonzero(data.split.trainable)))
    blank = np.count_nonzero(numbers == UNKNOWN)
    if blank == len(numbers):
        raise UserError(
            "A powerset learns only from rows without a blank target, and every row has one. "
            "Set method=ecc, which uses the known cells of each row."
        )
    if len(firsts) > MOST_COMBINATIONS:
        raise UserError(
            f"A powerset takes at most {MOST_COMBINATIONS:,} combinations of labels, and this "
            f"data has {len(firsts):,}. Set method=super_classes or method=ecc."
        )
    if blank:
        logger.warning(
            "The powerset leaves out %d of %d rows, which have a blank target.", blank, len(numbers)
        )
    return len(firsts)
