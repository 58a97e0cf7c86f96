"""`cv`: the whole of training, thresholds included, repeated with each fold left out."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from orchestrator import storage
from orchestrator.config.recipe import Recipe
from orchestrator.features.assembly import take_rows
from orchestrator.features.cache import cache_folder
from orchestrator.pipeline.assessment import assess, in_scope
from orchestrator.pipeline.inference import stream_scores
from orchestrator.pipeline.problem import Problem, assemble, read_problem
from orchestrator.pipeline.splitting import stratified_places
from orchestrator.settings import chosen_recipe, split_options
from orchestrator.training import fit_problem, workbench
from workers.errors import UserError
from workers.features import Features

log = logging.getLogger(__name__)

USUAL_FOLDS = 5


def cross_validate(
    data: storage.Location,
    *,
    folds: int | None = None,
    recipe: storage.Location | Recipe = "default",
    overrides: Mapping[str, Any] | None = None,
    optimize: str | None = None,
    seed: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """The mean of each metric over the folds, with `std` and `per_fold`. Options as for `train`."""
    chosen = chosen_recipe(recipe, overrides, optimize, seed)
    columns, resources = split_options(options)
    if folds is not None and columns.fold_column:
        raise UserError("Give --folds or --fold-column, not both.")
    problem = read_problem(data, chosen, columns, cache_folder(resources.cache), keep_source=True)
    fold = _folds(problem, folds, bool(columns.fold_column), chosen.seed)
    if problem.familiar is not None:  # such rows may be learned from, but never tested on
        fold = np.where(problem.familiar, -1, fold)
    turns, results = np.unique(fold[fold >= 0]), []
    with workbench(problem, chosen, resources, len(turns)) as bench:
        for number, turn in enumerate(turns, 1):
            log.info("Fold %d of %d.", number, len(turns))
            inside, outside = np.flatnonzero(fold != turn), np.flatnonzero(fold == turn)
            digests = problem.digests and [problem.digests[row] for row in inside]
            part = assemble([problem.data.take(inside)], [digests])
            if problem.familiar is not None:
                part = replace(part, familiar=problem.familiar[inside])
            if part.encoder is None:
                known, new = take_rows(bench.features, inside), take_rows(bench.features, outside)
            else:
                known = Features.of(part.table)
                new = Features.of(part.encoder.transform(problem.data.take(outside).table))
            fitted = fit_problem(part, known, chosen, bench.engine)
            truth = in_scope(problem.targets.take(outside), fitted.schema, chosen)
            scores = partial(stream_scores, fitted, new, bench.engine)
            results.append(assess(fitted, scores, truth).metrics)
    table = {name: [result[name] for result in results] for name in results[0]}
    return {
        "rows": len(fold),
        "folds": len(results),
        **{name: float(np.mean(values)) for name, values in table.items()},
        "std": {name: float(np.std(values, ddof=1)) for name, values in table.items()},
        "per_fold": results,
    }


def _folds(problem: Problem, folds: int | None, from_column: bool, seed: int) -> np.ndarray:
    if from_column:
        given = problem.data.folds
        if given is None or given.max() < 1:
            raise UserError("--fold-column must hold at least two different folds.")
        crossing = (
            len(np.unique(problem.groups * (given.max() + 1) + given)) - problem.groups.max() - 1
        )
        if crossing:
            log.warning("The given folds part %d groups or identical rows.", crossing)
        return given
    folds, groups = USUAL_FOLDS if folds is None else folds, problem.groups.max() + 1
    if not 2 <= folds <= groups:
        raise UserError(f"--folds must lie from 2 to the {groups} distinct rows or groups.")
    return stratified_places(problem.targets, problem.groups, seed) % folds
