"""Groups of targets that depend on each other, given the features."""

import logging
from dataclasses import replace

import numpy as np
from scipy import special

from labelfleet.orchestrator.config.chains import SuperClasses
from labelfleet.workers.chains.learners import BaseLearner, ChainLearner, number_rows
from labelfleet.workers.features import Features
from labelfleet.workers.targets import UNKNOWN, Targets
from labelfleet.workers.units import Split, TrainingData, Unit, deal_folds, fit_unit

MEASURED_ROWS = 4000
FOLDS = 3
COMPLETE_SHARE = 0.9  # of each member's known rows, which a group must keep

logger = logging.getLogger(__name__)


def measure_dependence(
    data: TrainingData, learner: BaseLearner, seed: int, *, device: str
) -> np.ndarray:
    """The task that reads the features. It gives `dependence`, on rows that are not reported."""
    allowed = np.flatnonzero(data.split.trainable & ~data.split.reported)
    rows = np.sort(np.random.default_rng(seed).permutation(allowed)[:MEASURED_ROWS])
    return dependence(_residuals(data, rows, learner, seed), data.targets.schema.offsets)


def find_groups(
    data: TrainingData, strength: np.ndarray, settings: SuperClasses
) -> list[np.ndarray]:
    """A partition of the targets, from `measure_dependence`."""
    allowed = np.flatnonzero(data.split.trainable & ~data.split.reported)
    schema = data.targets.schema
    tests = max(1, (schema.n_outputs**2 - int(np.sum(schema.widths**2))) // 2)
    critical = -special.ndtri(settings.significance / tests / 2)
    groups = partition(strength, critical, data.targets.take(allowed), settings)
    joint = [" + ".join(schema.select(group).names) for group in groups if len(group) > 1]
    more = f"; and {len(joint) - 8} more" if len(joint) > 8 else ""
    logger.info("Super-classes: %s%s", "; ".join(joint[:8]) or "no targets are dependent", more)
    return groups


def _residuals(data: TrainingData, rows: np.ndarray, learner: BaseLearner, seed: int) -> np.ndarray:
    """(rows, outputs) truth less the out-of-fold probability of one base model a target."""
    targets = data.targets.take(rows)
    groups = data.split.group[rows]
    fold = deal_folds(groups, FOLDS, seed)
    if fold.max() + 1 < FOLDS:
        return np.zeros(targets.positives.shape, np.float32)
    every = np.ones(len(rows), bool)
    split = Split(every, groups, fold, scored=every, reported=~every, refit=False)
    features = replace(Features.of(data.features.take(rows)), parts=data.features.parts)
    sample = TrainingData(features, targets, split)
    alone = ChainLearner(base=learner.base, scale=learner.scale, inputs="none")
    unit = Unit(0, np.arange(len(targets.schema.names)), seed)
    result = fit_unit(alone, unit, sample, alone.prepare(sample, seed, "cpu"), device="cpu")
    residuals = targets.positives.toarray() - result.held_out
    residuals[targets.unknown.toarray()[:, targets.schema.owners]] = 0
    return residuals


def dependence(residuals: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """(targets, targets) the largest z-score of the covariance of two targets' residuals."""
    squares = residuals * residuals
    totals = squares.sum(axis=0)
    # Rare labels may never meet, and then the observed variance of their product is too small.
    variance = np.maximum(squares.T @ squares, np.outer(totals, totals) / len(residuals))
    scores = abs(residuals.T @ residuals) / np.sqrt(variance + 1e-12)
    return np.maximum.reduceat(np.maximum.reduceat(scores, offsets[:-1]), offsets[:-1], axis=1)


def partition(
    strength: np.ndarray, critical: float, targets: Targets, settings: SuperClasses
) -> list[np.ndarray]:
    """Join the groups of each dependent pair, strongest first, while the caps allow."""
    group_of = [(target,) for target in range(len(strength))]
    known = len(targets) - np.bincount(targets.unknown.indices, minlength=len(strength))
    refused = set()
    pairs = np.argwhere(np.triu(strength > critical, 1))
    for first, second in pairs[np.argsort(-strength[tuple(pairs.T)], kind="stable")]:
        joined = tuple(sorted(group_of[first] + group_of[second]))
        if group_of[first] == group_of[second] or len(joined) > settings.max_size:
            continue
        if joined in refused:
            continue
        firsts, numbers = number_rows(targets.select(np.array(joined)))
        complete = np.count_nonzero(numbers != UNKNOWN)
        too_blank = complete < COMPLETE_SHARE * known[list(joined)].max()
        if too_blank or len(firsts) > settings.max_combinations:
            refused.add(joined)
            continue
        for target in joined:
            group_of[target] = joined
    return [np.array(group) for group in sorted(set(group_of))]
