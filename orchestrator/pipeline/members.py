"""Fitting one member of a model: plan, dispatch and, for a joint learner, calibration."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from labelfleet.orchestrator.config.loading import vary
from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.methods.table import method_of
from labelfleet.orchestrator.pipeline.dispatch import Store, run_plan
from labelfleet.orchestrator.pipeline.fitted import USED_FEATURES, Member
from labelfleet.orchestrator.pipeline.occurring import of_all_labels
from labelfleet.orchestrator.scoring.cells import dense
from labelfleet.orchestrator.scoring.counts import known_outputs
from labelfleet.orchestrator.storage.fingerprint import fingerprint
from labelfleet.workers.features import Features, Matrix
from labelfleet.workers.heads.linear.sampling import average_precision, sample_labels
from labelfleet.workers.joint import JointLearner, calibrate_units
from labelfleet.workers.targets import Schema, Targets
from labelfleet.workers.units import Model, Split, TrainingData

log = logging.getLogger(__name__)


class MemberFitter:
    """Fits variants of a recipe to one set of rows, which it shares with the tasks once."""

    def __init__(
        self,
        recipe: Recipe,
        features: Features,
        targets: Targets,
        split: Split,
        engine: Engine,
        estimator: Any = None,
        store: Store | None = None,
    ) -> None:
        self.recipe, self.engine, self.estimator, self.store = recipe, engine, estimator, store
        self.name = fingerprint(features.name or features, targets, split) if store else ""
        self.data = TrainingData(engine.share_features(features), targets, split)
        self.handle = engine.share(self.data)

    def fit(self, changes: dict[str, Any]) -> tuple[Member, Matrix]:
        """The member and its held-out scores."""
        method, engine = method_of(vary(self.recipe, changes)), self.engine
        plan = method.plan_on(engine, self.handle, self.data, method.learner(self.estimator))
        log.info(
            "%s: %d tasks on the %s engine (%s).",
            method.description,
            -(-len(plan.units) // plan.pack),
            engine.name,
            engine.device if plan.learner.uses_gpu else "cpu",
        )
        schema, seed = self.data.targets.schema, self.recipe.seed
        member, scores = run_plan(
            plan, changes, self.handle, schema, engine, seed, self.store, self.name
        )
        if not isinstance(plan.learner, JointLearner):
            return member, scores
        call = (plan.learner, member.shared, member.folds, self.handle)
        [(_, (shared, scores))] = engine.map(calibrate_units, [call], 1, False)
        return _with_shared(replace(member, folds=[]), shared, self.store), scores

    def promises_more(self, changes: dict[str, Any], rival: Matrix, labels: np.ndarray) -> bool:
        """Whether `changes` beat the held-out scores `rival` on a sample of the tags.

        `labels` holds the column of `rival` for each of this fitter's targets.
        """
        data, random = self.data, np.random.default_rng(self.recipe.seed)
        tuning = data.targets.take(np.flatnonzero(data.split.tuning))
        if not tuning.schema.is_tags or not tuning.positives.nnz:
            return True
        sample = np.sort(sample_labels(tuning.counts(), random))
        settings = (data.targets.select(sample), data.split, self.engine)
        scores = MemberFitter(self.recipe, data.features, *settings).fit(changes)[1]
        truth, rows = tuning.select(sample), data.split.tuning[data.split.scored]
        known = known_outputs(truth)
        own, other = (
            average_precision(truth.positives.toarray()[known], dense(one)[rows][known])
            for one in (scores, rival[:, labels[sample]])
        )
        return own > other

    def restored(
        self,
        member: Member,
        scores: Matrix,
        used: np.ndarray | None,
        labels: np.ndarray | None,
        schema: Schema,
    ) -> tuple[Member, Matrix]:
        """For all features and all of `schema`, after a fit to `used` features and `labels`."""
        if used is not None:
            member = reading(used, member, self.store)
        if labels is None:
            return member, scores
        columns = [labels[own] for own in member.columns]
        return replace(member, columns=columns), of_all_labels(scores, labels, schema)


def reading(columns: np.ndarray, member: Member, store: Store | None) -> Member:
    """`member`, which was fitted to `columns` of the features, for all of them."""
    used = columns[member.shared.arrays.get(USED_FEATURES, slice(None))]
    arrays = member.shared.arrays | {USED_FEATURES: used}
    return _with_shared(member, replace(member.shared, arrays=arrays), store)


def _with_shared(member: Member, shared: Model, store: Store | None) -> Member:
    if not store:
        return replace(member, shared=shared)
    # Under a new name, since a run that resumes needs the earlier model as it was.
    name = fingerprint(member.files[0], shared)
    store.save_model(name, shared)
    return replace(member, shared=shared, files=[name, *member.files[1:]])
