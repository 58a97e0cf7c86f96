"""`sweep`: from a data file and a space to a leaderboard and the best run."""

import json
import logging
from typing import Any

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.config.effect import check_keys_for_data
from labelfleet.orchestrator.config.loading import load_recipe, to_yaml
from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.features.tables.encoding import tables_name
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.orchestrator.methods.table import method_of
from labelfleet.orchestrator.pipeline.fitting import fit_problem
from labelfleet.orchestrator.pipeline.problem import Problem, read_problem
from labelfleet.orchestrator.report import REPORT
from labelfleet.orchestrator.report.sweep_page import render_sweep
from labelfleet.orchestrator.runs.model_files import RUN_FOLDER, ModelFiles
from labelfleet.orchestrator.storage.fingerprint import fingerprint
from labelfleet.orchestrator.storage.folders import FolderKind, claim
from labelfleet.orchestrator.workflows.options import RecipeOptions, TrainOptions
from labelfleet.orchestrator.workflows.sweeps.attempts import attempts
from labelfleet.orchestrator.workflows.sweeps.bench import Bench, Sources, common_split
from labelfleet.orchestrator.workflows.sweeps.leaderboard import Leaderboard, Sweep
from labelfleet.orchestrator.workflows.sweeps.recipes import Family
from labelfleet.orchestrator.workflows.sweeps.search import Search, SearchOptions
from labelfleet.orchestrator.workflows.sweeps.space import read_space
from labelfleet.orchestrator.workflows.sweeps.study import Study
from labelfleet.orchestrator.workflows.sweeps.trials import TRIAL_FILE, TRIALS, Journal
from labelfleet.orchestrator.workflows.training import RunWriter
from labelfleet.workers.errors import UserError
from labelfleet.workers.units import Split

log = logging.getLogger(__name__)

BEST, BEST_RECIPE, TABLE, SUMMARY = "best", "best.yaml", "trials.csv", "sweep.json"
FAILURES_NAMED = 20
SWEEP_FOLDER = FolderKind("a finished sweep", (SUMMARY,), f"{TRIALS}/{TRIAL_FILE.pattern}")


def sweep(
    data: Any,
    out: storage.Location,
    *,
    search: SearchOptions,
    recipe: RecipeOptions,
    options: TrainOptions,
    columns: DataOptions,
    resources: Resources,
) -> Sweep:
    """Try the recipes of a space on `data`, and write the folder `out`."""
    family, writer = Family(load_recipe(recipe.recipe), recipe.settings), RunWriter(options)
    plan = None if search.space is None else Search(family, read_space(search.space), search)
    with claim(out, SWEEP_FOLDER, options.overwrite) as folder, Workspace(resources) as workspace:
        first, given = plan.probes[0] if plan else family.common, (data, options.valid)
        problem = read_problem(given, first, columns, workspace, options.skip_bad_images)
        kind = {"has_images": problem.images is not None, "is_tags": problem.targets.schema.is_tags}
        plan = plan or Search(*family.with_default_space(**kind), search, with_reference=True)
        for one in (family.start, *plan.probes):
            check_keys_for_data(one, **kind)
        split = common_split(problem, plan.probes)
        sources = Sources(problem, plan.recipes, workspace.cache)
        metric = family.common.metric(kind["is_tags"])
        study = Study(plan, search, Journal(folder, _study_name(plan, search, sources, split)))
        cost = sum(map(problem.fit_seconds, plan.probes)) / len(plan.probes)
        engine = workspace.engine(cost * study.left + sources.seconds())
        bench = sources.bench(split, metric, engine)
        _run_trials(study, bench, engine)
        board = Leaderboard(metric, list(plan.space.axes), study.ranking())
        winner = _winner(board, plan, folder)
        log.info("Fitting the winner: %s.", board.trials[0].name)
        # The trials may repay starting Ray's processes where the winner's one fit does not.
        engine, features = workspace.engine(cost), bench.features_of(winner)
        with claim(storage.join(folder, BEST), RUN_FOLDER, overwrite=True) as run:
            fitted = fit_problem(problem, features, winner, engine, ModelFiles(run), split)
            featurizer = sources.featurizers[winner.features]
            best = writer.write(run, problem, winner, fitted, featurizer, engine)
        result = Sweep(folder, board, best, int(split.tuning.sum()), best.summary["seconds"])
        _write(result, problem, plan)
        study.journal.drop_other_studies()
        return result


def _is_finished(folder: str) -> bool:
    return storage.is_file(storage.join(folder, SUMMARY))


def _study_name(plan: Search, budget: SearchOptions, sources: Sources, split: Split) -> str:
    """Of everything that shapes a trial's result. Budgets do not, so a sweep can be extended."""
    problem = sources.problem
    loaded = [one.backbones for one in sources.featurizers.values() if one.backbones]
    weights = {one.digest for found in loaded for one in found.backbones}
    recipes = [one.model_dump() for one in plan.probes]
    settings = (recipes, list(plan.space.axes.items()), plan.kind, budget.early_stopping)
    tables = problem.encoder and tables_name(problem.encoder, [f.table for f in problem.files])
    rows = (problem.images and problem.images.digests, tables, problem.targets, split)
    return fingerprint(settings, rows, sorted(weights))


def _run_trials(study: Study, bench: Bench, engine: Engine) -> None:
    if not study.left:
        return
    if engine.name == "ray":
        from labelfleet.orchestrator.workflows.sweeps.on_tune import run_on_tune

        uses_gpu = engine.device != "cpu" and any(
            method_of(recipe).learner().uses_gpu for recipe in study.search.probes
        )
        run_on_tune(study, bench, engine, uses_gpu)  # type: ignore[arg-type]
        return
    log.info("Trials: %d on the local engine, one at a time.", study.left)
    for order in study.orders():
        for outcome in attempts(order, bench, engine):
            if not study.report(order.number, outcome):
                break


def _winner(board: Leaderboard, plan: Search, folder: str) -> Recipe:
    first = board.trials[0]
    if first.status != "failed":
        return (plan.family.candidate(first.point) if first.point else plan.listed[0]).recipe
    if not _is_finished(folder):  # an earlier sweep is replaced only by a whole one
        storage.write_text(storage.join(folder, TABLE), board.to_csv())
    listed = "".join(f"\n  {one.name}: {one.error}" for one in board.failures[:FAILURES_NAMED])
    raise UserError(f"No trial succeeded; all {len(board.trials)} failed.{listed}")


def _write(result: Sweep, problem: Problem, plan: Search) -> None:
    best = result.best
    recipe = to_yaml(best.recipe, [] if best.backbones else ["features"])
    texts = {
        TABLE: result.leaderboard.to_csv(),
        BEST_RECIPE: recipe,
        REPORT: render_sweep(result, plan.space, problem.data.source, recipe),
        SUMMARY: json.dumps(result.to_json(), indent=1),  # last: it marks the sweep as finished
    }
    for name, text in texts.items():
        storage.write_text(storage.join(result.folder, name), text)
