"""The one pipeline: split, plan, dispatch, merge, choose, and tune the decisions."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from labelfleet.orchestrator.config.effect import unused_keys
from labelfleet.orchestrator.config.loading import vary
from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.methods.candidates import (
    LINEAR,
    candidates,
    likeliest,
    lost_when_quick,
)
from labelfleet.orchestrator.methods.table import method_of
from labelfleet.orchestrator.pipeline.dispatch import Store
from labelfleet.orchestrator.pipeline.fitted import (
    Fitted,
    HeldOut,
    Member,
)
from labelfleet.orchestrator.pipeline.members import MemberFitter, reading
from labelfleet.orchestrator.pipeline.occurring import (
    occurring_features,
    occurring_labels,
)
from labelfleet.orchestrator.pipeline.problem import Problem
from labelfleet.orchestrator.pipeline.sources import Source, find_sources
from labelfleet.orchestrator.pipeline.splitting import FEWEST_GROUPS, RowConstraints, make_split
from labelfleet.orchestrator.pipeline.stacking import fit_stack, stacked_scores
from labelfleet.orchestrator.scoring.counts import DECISION_METRICS, Counts
from labelfleet.orchestrator.scoring.decisions import Rule, tune_rule
from labelfleet.orchestrator.scoring.metrics import evaluate
from labelfleet.workers.features import Features, Matrix
from labelfleet.workers.targets import Targets
from labelfleet.workers.units import Split

log = logging.getLogger(__name__)

BLENDED = {"method": "clusters", "head.kind": "dense", "clusters.strategy": "none"}
BLEND_WEIGHTS = (0.0, 0.2, 0.35, 0.5, 0.75)


def fit_problem(
    problem: Problem,
    features: Features,
    recipe: Recipe,
    engine: Engine,
    store: Store | None = None,
    split: Split | None = None,
) -> Fitted:
    targets = problem.learned_targets(recipe)
    return fit_model(features, targets, recipe, engine, rows=split or problem.rows, store=store)


def fit_model(
    features: Features,
    targets: Targets,
    recipe: Recipe,
    engine: Engine,
    *,
    rows: RowConstraints | Split | None = None,
    estimator: Any = None,
    store: Store | None = None,
) -> Fitted:
    """Train `recipe`. `rows` is the split to use, or what a split must respect."""
    rows = rows or RowConstraints(np.arange(len(targets)))
    if sources := find_sources(recipe, features, targets):
        chosen = _stack_sources(sources, features, targets, recipe, engine, rows, store)
    else:
        chosen = _choose_members(features, targets, recipe, engine, rows, store, estimator)
    split, scores, tuning = chosen.split, chosen.scores, chosen.tuning
    validate = isinstance(rows, Split) or rows.validate
    rule = tuning.rule(scores) if validate else Rule(recipe.threshold or 0.5)
    held_out = HeldOut(np.flatnonzero(split.scored), scores, split.reported[split.scored])
    kept = held_out if split.reported.any() else None
    fitted = Fitted(targets.schema, chosen.members, rule, tuning.counts, tuning.rows, kept)
    return replace(fitted, tried=chosen.tried, stack=chosen.stack)


@dataclass(frozen=True)
class _Chosen:
    members: list[Member]
    scores: Matrix  # of the split's scored rows
    split: Split
    tuning: "Tuning"
    tried: list[dict[str, Any]]
    stack: np.ndarray | None = None


def _choose_members(
    features: Features,
    targets: Targets,
    recipe: Recipe,
    engine: Engine,
    rows: RowConstraints | Split,
    store: Store | None,
    estimator: Any = None,
) -> _Chosen:
    """The best of the recipe's candidates, with a dense head if blending gains."""
    used = occurring_features(recipe, features)
    labels = occurring_labels(recipe, targets, _trainable(rows))
    features = features if used is None else features.select(used)
    learned = targets if labels is None else targets.select(labels)
    options = candidates(recipe, features, learned)
    # The linear head, as a challenger, takes whatever folds the others want.
    recipes = [vary(recipe, one) for one in options if one != LINEAR or one is options[0]]
    split = rows if isinstance(rows, Split) else choose_split(recipes, learned, rows)
    fitter = MemberFitter(recipe, features, learned, split, engine, estimator, store)

    def fit(changes: dict[str, Any]) -> tuple[Member, Matrix]:
        return fitter.restored(*fitter.fit(changes), used, labels, targets.schema)

    tuning = Tuning(recipe, targets, split)
    member, scores = fit(options[0])
    tried: list[dict[str, Any]] = []
    if len(options) > 1 and tuning.has_rows:
        tried = [{"changes": options[0], tuning.metric: tuning.measure(scores)}]
        places = np.arange(len(learned.schema.names)) if labels is None else labels
        for changes in options[1:]:
            if changes == LINEAR and not fitter.promises_more(changes, scores, places):
                continue
            if lost_when_quick(changes, options, member.changes):
                continue
            other, other_scores = fit(changes)
            value = tuning.measure(other_scores)
            if value > max(one[tuning.metric] for one in tried):
                member, scores = other, other_scores
            tried.append({"changes": changes, tuning.metric: value})
        tried = tried if len(tried) > 1 else []
        log.info("Validation keeps %s.", method_of(vary(recipe, member.changes)).description)
    members = [member]
    # A dense head has no place beside a linear one that keeps only the best of many labels.
    if recipe.head.blend and tuning.has_rows and not member.shared.info.get("depth"):
        neural, neural_scores = fit(BLENDED)
        weight = max(
            BLEND_WEIGHTS, key=lambda w: tuning.measure((1 - w) * scores + w * neural_scores)
        )
        log.info("Validation gives the dense head a weight of %g.", weight)
        if weight:
            members = [replace(member, weight=1 - weight), replace(neural, weight=weight)]
            scores = (1 - weight) * scores + weight * neural_scores
    return _Chosen(members, scores, split, tuning, tried)


def _stack_sources(
    sources: list[Source],
    features: Features,
    targets: Targets,
    recipe: Recipe,
    engine: Engine,
    rows: RowConstraints | Split,
    store: Store | None,
) -> _Chosen:
    """A model for each source, on the first one's split. The tuning rows weigh their scores."""
    members, scores = list[Member](), list[Matrix]()
    for number, source in enumerate(sources):
        log.info("Learning from the %s.", source.name)
        own, varied = source.select(features, engine), vary(recipe, source.changes)
        chosen = _choose_members(own, targets, varied, engine, rows, store)
        rows, tuning = chosen.split, chosen.tuning
        scores.append(chosen.scores)
        for member in chosen.members:
            changed = replace(member, changes=source.changes | member.changes, source=number)
            members.append(reading(source.columns, changed, store))
    prior = tuning.counts / tuning.rows
    stack = fit_stack([one[tuning.mask] for one in scores], tuning.targets, prior)
    stacked = stacked_scores(scores, stack, targets.schema)
    return replace(chosen, members=members, scores=stacked, tried=[], stack=stack)


def _trainable(rows: RowConstraints | Split) -> np.ndarray:
    if isinstance(rows, Split):
        return rows.trainable
    return np.ones(len(rows.groups), bool) if rows.valid is None else ~rows.valid


def choose_split(recipes: list[Recipe], targets: Targets, rows: RowConstraints) -> Split:
    recipe, size, groups, validate = recipes[0], len(targets), rows.groups, rows.validate
    if not validate and len(recipes) == 1 and not method_of(recipe).has_clusters:
        return replace(Split.without_validation(size), group=groups)
    split = make_split(
        targets,
        groups,
        seed=recipe.seed,
        fraction=recipe.validation.fraction,
        wanted_rows=min(method_of(one).held_out_rows(size) for one in recipes),
        refit=recipe.validation.refit or "validation.refit" in unused_keys(recipe),
        valid=rows.valid,
        seen_by_backbone=rows.seen_by_backbone,
        cells_a_row=max(method_of(likeliest(one, targets)).cells_a_row(targets) for one in recipes),
    )
    if validate and not split.scored.any():
        log.warning(
            "Fewer than %d distinct rows or groups: nothing is validated or tuned.", FEWEST_GROUPS
        )
    return split if validate else replace(split, reported=np.zeros(size, bool))


class Tuning:
    """Makes every choice from the tuning rows, and so leaves the reported rows untouched."""

    def __init__(self, recipe: Recipe, targets: Targets, split: Split) -> None:
        self.metric, self.threshold = recipe.metric(targets.schema.is_tags), recipe.threshold
        self.counts = targets.take(np.flatnonzero(split.trainable)).counts()
        self.rows = int(split.trainable.sum())
        self.mask = split.tuning[split.scored]
        self.targets = targets.take(np.flatnonzero(split.tuning))
        self.has_rows = bool(self.mask.any())
        # Where no row has several tags, they are classes, and a prediction has one at most too.
        tags = np.diff(targets.positives.indptr)
        self.single = targets.schema.is_tags and tags.max() == 1 and not targets.unknown.nnz
        if self.single and tags.min() == 1 and "threshold" not in recipe.given:
            self.threshold = 0.0

    def rule(self, scores: Matrix) -> Rule:
        rule = Rule(0.5 if self.threshold is None else self.threshold)
        if self.threshold is None and self.has_rows:
            rule = tune_rule(scores[self.mask], self.targets, self.metric)
        return replace(rule, single=bool(self.single))

    def measure(self, scores: Matrix) -> float:
        own = scores[self.mask]
        decisions = self.rule(scores).decide(own, self.targets.schema)
        if self.metric in DECISION_METRICS:
            return float(DECISION_METRICS[self.metric](Counts.of(decisions, self.targets)))
        block = (own, decisions, self.targets)
        return evaluate(lambda: [block], self.counts, self.rows).metrics[self.metric]
