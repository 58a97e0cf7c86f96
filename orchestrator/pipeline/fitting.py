"""The one pipeline: split, plan, dispatch, merge, choose, and tune the decisions."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from orchestrator.config.effect import unused_keys
from orchestrator.config.loading import vary
from orchestrator.config.recipe import Recipe
from orchestrator.engines.base import Engine
from orchestrator.fingerprint import fingerprint
from orchestrator.methods import planning
from orchestrator.pipeline.dispatch import Store, run_plan
from orchestrator.pipeline.fitted import Fitted, HeldOut, Member
from orchestrator.pipeline.splitting import FEWEST_GROUPS, make_split
from orchestrator.scoring.counts import DECISION_METRICS, Counts
from orchestrator.scoring.decisions import Rule, tune_rule
from orchestrator.scoring.metrics import evaluate
from workers.features import Features
from workers.targets import Targets
from workers.units import Split, TrainingData

log = logging.getLogger(__name__)

BLENDED = {"method": "clusters", "head.kind": "dense", "clusters.strategy": "none"}
BLEND_WEIGHTS = (0.0, 0.2, 0.35, 0.5, 0.75)


def fit_model(
    features: Features,
    targets: Targets,
    recipe: Recipe,
    engine: Engine,
    *,
    groups: np.ndarray | None = None,
    estimator: Any = None,
    validate: bool = True,
    valid: np.ndarray | None = None,
    familiar: np.ndarray | None = None,
    store: Store | None = None,
    split: Split | None = None,
) -> Fitted:
    """Train `recipe`.

    `valid` marks rows to validate on and never learn from; `familiar`, the reverse.
    Without `validate`, decisions are plain, and only heads that must tune themselves hold rows out.
    """
    options = planning.candidates(recipe, features, targets)
    recipes = [vary(recipe, one) for one in options]
    split = split or choose_split(recipes, targets, groups, validate, valid, familiar)
    name = fingerprint(features, targets, split) if store else ""
    data = TrainingData(engine.share_features(features), targets, split)
    handle = engine.share(data)

    def fit(changes: dict[str, Any]) -> tuple[Member, np.ndarray]:
        varied = vary(recipe, changes)
        plan = planning.make_plan(varied, data, planning.make_learner(varied, estimator))
        log.info(
            "%s: %d tasks on the %s engine (%s).",
            describe(varied),
            -(-len(plan.units) // plan.pack),
            engine.name,
            engine.device if plan.learner.uses_gpu else "cpu",
        )
        return run_plan(plan, changes, handle, targets.schema, engine, recipe.seed, store, name)

    judge = Judge(recipe, targets, split)
    member, scores = fit(options[0])
    tried: list[dict[str, Any]] = []
    if len(options) > 1 and judge.able:
        tried = [{"changes": options[0], judge.metric: judge.value(scores)}]
        for changes in options[1:]:
            rival, rival_scores = fit(changes)
            value = judge.value(rival_scores)
            if value > max(one[judge.metric] for one in tried):
                member, scores = rival, rival_scores
            tried.append({"changes": changes, judge.metric: value})
        log.info("Validation keeps %s.", describe(vary(recipe, member.changes)))
    members = [member]
    if recipe.head.blend and judge.able:
        neural, neural_scores = fit(BLENDED)
        weight = max(BLEND_WEIGHTS, key=lambda w: judge.value((1 - w) * scores + w * neural_scores))
        log.info("Validation gives the dense head a weight of %g.", weight)
        if weight:
            members = [replace(member, weight=1 - weight), replace(neural, weight=weight)]
            scores = (1 - weight) * scores + weight * neural_scores
    rule = judge.rule(scores) if validate and judge.able else Rule(recipe.threshold or 0.5)
    held_out = HeldOut(np.flatnonzero(split.scored), scores, split.reported[split.scored])
    kept = held_out if split.reported.any() else None
    return Fitted(targets.schema, members, rule, judge.counts, judge.rows, kept, tried)


def describe(recipe: Recipe) -> str:
    if planning.uses_clusters(recipe):
        return f"label clusters with a {recipe.head.kind} head"
    return f"{recipe.method} of {recipe.base.kind}"


def choose_split(
    recipes: list[Recipe],
    targets: Targets,
    groups: np.ndarray | None,
    validate: bool,
    valid: np.ndarray | None,
    familiar: np.ndarray | None = None,
) -> Split:
    recipe, size = recipes[0], len(targets)
    groups = np.arange(size) if groups is None else groups
    if not validate and len(recipes) == 1 and not planning.uses_clusters(recipe):
        return replace(Split.without_validation(size), group=groups)
    split = make_split(
        targets,
        groups,
        seed=recipe.seed,
        fraction=recipe.validation.fraction,
        wanted_rows=min(planning.wanted_rows(one, size) for one in recipes),
        refit=recipe.validation.refit or "validation.refit" in unused_keys(recipe),
        valid=valid,
        familiar=familiar,
    )
    if validate and not split.scored.any():
        log.warning(
            "Fewer than %d distinct rows or groups: nothing is validated or tuned.", FEWEST_GROUPS
        )
    return split if validate else replace(split, reported=np.zeros(size, bool))


class Judge:
    """Makes every choice from the tuning rows, and so leaves the reported rows untouched."""

    def __init__(self, recipe: Recipe, targets: Targets, split: Split) -> None:
        self.metric, self.threshold = recipe.metric(targets.schema.is_tags), recipe.threshold
        self.counts = targets.take(np.flatnonzero(split.trainable)).counts()
        self.rows = int(split.trainable.sum())
        self.tuning = split.tuning[split.scored]
        self.targets = targets.take(np.flatnonzero(split.tuning))
        self.able = bool(self.tuning.any())

    def rule(self, scores: np.ndarray) -> Rule:
        if self.threshold is not None:
            return Rule(self.threshold)
        return tune_rule(scores[self.tuning], self.targets, self.metric)

    def value(self, scores: np.ndarray) -> float:
        own = scores[self.tuning]
        decisions = self.rule(scores).decide(own, self.targets.schema)
        if self.metric in DECISION_METRICS:
            return float(DECISION_METRICS[self.metric](Counts.of(decisions, self.targets)))
        block = (own, decisions, self.targets)
        return evaluate(lambda: [block], self.counts, self.rows).metrics[self.metric]
