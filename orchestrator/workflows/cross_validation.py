"""`cv`: the whole of training, thresholds included, repeated with each fold left out."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.orchestrator.pipeline.assessment import assess, in_scope
from labelfleet.orchestrator.pipeline.inference import Scores
from labelfleet.orchestrator.pipeline.input_fitting import fit_inputs
from labelfleet.orchestrator.pipeline.label_names import LabelNames
from labelfleet.orchestrator.pipeline.problem import Problem, assemble, read_problem
from labelfleet.orchestrator.pipeline.splitting import stratified_places
from labelfleet.orchestrator.scoring.intervals import Spread, jackknife
from labelfleet.orchestrator.workflows.options import RecipeOptions
from labelfleet.orchestrator.workflows.training import prepare
from labelfleet.workers.errors import UserError

log = logging.getLogger(__name__)

USUAL_FOLDS = 5


def cross_validate(
    data: Any,
    *,
    folds: int | None = None,
    recipe: RecipeOptions,
    columns: DataOptions,
    resources: Resources,
) -> dict[str, Any]:
    """The mean of each metric over the folds, with `intervals`, `std` and `per_fold`."""
    chosen, results, spreads = recipe.load(), [], []
    if folds is not None and columns.fold_column:
        raise UserError("Give --folds or --fold-column, not both.")
    with Workspace(resources) as workspace:
        problem = read_problem([data], chosen, columns, workspace)
        [rows], seen = problem.files, problem.rows.seen_by_backbone
        fold = _folds(problem, folds, bool(columns.fold_column), chosen.seed)
        if seen is not None:  # such rows may be learned from, but never tested on
            fold = np.where(seen, -1, fold)
        turns, block = np.unique(fold[fold >= 0]), chosen.channel_block
        featurizer, engine = prepare(problem, chosen, workspace, len(turns))
        for number, turn in enumerate(turns, 1):
            log.info("Fold %d of %d.", number, len(turns))
            inside, outside = np.flatnonzero(fold != turn), np.flatnonzero(fold == turn)
            part = assemble([rows.take(inside)], workspace)
            if seen is not None:
                part = replace(part, rows=replace(part.rows, seen_by_backbone=seen[inside]))
            own = replace(featurizer, encoder=part.encoder)
            fitted, own = fit_inputs(part, own, chosen, engine, LabelNames())
            truth = in_scope(problem.targets.take(outside), fitted.schema, chosen)
            new = own.featurize([rows.take(outside)], block, engine)
            scores = Scores(fitted, new, engine)
            found = assess(fitted, scores, truth)
            results.append(found.metrics)
            left_out = jackknife(found, problem.rows.groups[outside])
            spreads.append({name: Spread.of(values) for name, values in left_out.items()})
    table = {name: [result[name] for result in results] for name in results[0]}
    means = {name: float(np.mean(values)) for name, values in table.items()}
    spread = {name: Spread.of_mean([own[name] for own in spreads]) for name in means}
    return {
        "rows": len(fold),
        "folds": len(results),
        **means,
        "intervals": {name: spread[name].around_share(mean) for name, mean in means.items()},
        "std": {name: float(np.std(values, ddof=1)) for name, values in table.items()},
        "per_fold": results,
    }


def _folds(problem: Problem, folds: int | None, from_column: bool, seed: int) -> np.ndarray:
    if from_column:
        given = problem.data.folds
        if given is None or given.max() < 1:
            raise UserError("--fold-column must hold at least two different folds.")
        crossing = (
            len(np.unique(problem.rows.groups * (given.max() + 1) + given))
            - problem.rows.groups.max()
            - 1
        )
        if crossing:
            log.warning("The given folds part %d groups or identical rows.", crossing)
        return given
    folds, groups = USUAL_FOLDS if folds is None else folds, problem.rows.groups.max() + 1
    if not 2 <= folds <= groups:
        raise UserError(f"--folds must lie from 2 to the {groups} distinct rows or groups.")
    return stratified_places(problem.targets, problem.rows.groups, seed) % folds
