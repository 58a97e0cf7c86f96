"""`sweep`: from a data file and a space to a leaderboard and the best run."""

import json
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from orchestrator import storage
from orchestrator.config.effect import check_keys_for_data
from orchestrator.config.loading import flatten, to_yaml
from orchestrator.config.recipe import Recipe
from orchestrator.data.writing import read_label_names
from orchestrator.engines import open_engine
from orchestrator.engines.base import Engine
from orchestrator.features.cache import cache_folder
from orchestrator.fingerprint import fingerprint
from orchestrator.methods.planning import make_learner
from orchestrator.pipeline.problem import Problem, read_problem
from orchestrator.report import REPORT
from orchestrator.report.sweep_page import render_sweep
from orchestrator.runs.folder import claim, exclusive
from orchestrator.settings import chosen_recipe, split_options
from orchestrator.sweeps.attempts import attempts
from orchestrator.sweeps.bench import Bench, Sources, common_split
from orchestrator.sweeps.leaderboard import Leaderboard, Sweep
from orchestrator.sweeps.recipes import Family
from orchestrator.sweeps.search import Search, SearchOptions
from orchestrator.sweeps.space import read_space
from orchestrator.sweeps.study import Study
from orchestrator.sweeps.trials import Journal, has_journal
from orchestrator.training import finish_run, fit_cost, fit_problem
from workers.errors import UserError
from workers.units import Split

log = logging.getLogger(__name__)

BEST, BEST_RECIPE, TABLE, SUMMARY = "best", "best.yaml", "trials.csv", "sweep.json"
FAILURES_NAMED = 20


def sweep(
    data: storage.Location,
    out: storage.Location,
    *,
    space: storage.Location | Mapping[str, Any] | None = None,
    search: str | None = None,
    trials: int | None = None,
    time_budget: float | None = None,
    early_stopping: bool = True,
    recipe: storage.Location | Recipe = "default",
    overrides: Mapping[str, Any] | None = None,
    optimize: str | None = None,
    seed: int | None = None,
    valid: storage.Location | None = None,
    overwrite: bool = False,
    skip_bad_images: bool = False,
    label_names: storage.Location | None = None,
    thumbnails: bool = False,
    **options: Any,
) -> Sweep:
    """Try the recipes of `space` on `data`, and write the folder `out`. Options as for `train`."""
    start = time.monotonic()
    budget = SearchOptions(search, trials, time_budget, early_stopping)
    flags = {key: v for key, v in {"optimize": optimize, "seed": seed}.items() if v is not None}
    family = Family(chosen_recipe(recipe, None, None, None), flatten(overrides or {}) | flags)
    plan = None if space is None else Search(family, read_space(space), budget)
    columns, resources = split_options(options)
    names = read_label_names(label_names) if label_names else {}
    cache = cache_folder(resources.cache)
    with _claim_folder(out, overwrite) as folder:
        first = plan.probes[0] if plan else family.common
        problem = read_problem(data, first, columns, cache, valid, skip_bad_images)
        kind = {"has_images": problem.table is None, "is_tags": problem.targets.schema.is_tags}
        plan = plan or Search(*family.with_default_space(**kind), budget, with_reference=True)
        for one in (family.start, *plan.probes):
            check_keys_for_data(one, **kind)
        split, sources = common_split(problem, plan.probes), Sources(problem, plan.recipes, cache)
        metric = family.common.metric(kind["is_tags"])
        study = Study(plan, budget, Journal(folder, _study_name(plan, budget, sources, split)))
        cost = sum(fit_cost(problem, one) for one in plan.probes) / len(plan.probes)
        # The trials may repay starting Ray's processes where the winner's one fit does not.
        with (
            open_engine(resources, cost) as finisher,
            open_engine(resources, cost * study.left + sources.seconds()) as engine,
        ):
            bench = sources.bench(split, metric, engine)
            _run_trials(study, bench, engine)
            board = Leaderboard(metric, list(plan.space.axes), study.ranking())
            winner = _winner(board, plan, folder)
            log.info("Fitting the winner: %s.", board.trials[0].name)
            with claim(storage.join(folder, BEST), overwrite=True) as files:
                features = bench.features_of(winner)
                fitted = fit_problem(problem, features, winner, finisher, files, split=split)
                featurizer = sources.featurizers.get(winner.features)
                facts = {"engine": finisher.name, "seconds": round(time.monotonic() - start, 1)}
                best = finish_run(
                    files, problem, winner, fitted, featurizer, names, facts, thumbnails=thumbnails
                )
        result = Sweep(folder, board, best, int(split.tuning.sum()), best.summary["seconds"])
        _write(result, problem, plan)
        study.journal.drop_other_studies()
        return result


@contextmanager
def _claim_folder(out: storage.Location, overwrite: bool) -> Iterator[str]:
    folder = storage.absolute(out)
    if storage.is_file(folder):
        raise UserError(f"--out {out} is a file; name a folder.")
    with exclusive(folder):
        if _is_finished(folder) and not overwrite:
            raise UserError(f"{out} holds a finished sweep; add --overwrite to replace it.")
        if not _is_finished(folder) and not has_journal(folder):
            for name in storage.list_files(folder, recursive=True):
                if not name.startswith(".") and not name.endswith(".log"):
                    raise UserError(f"--out {out} holds other files ({name}); name a new folder.")
        yield folder


def _is_finished(folder: str) -> bool:
    return storage.is_file(storage.join(folder, SUMMARY))


def _study_name(plan: Search, budget: SearchOptions, sources: Sources, split: Split) -> str:
    """Of everything that shapes a trial's result. Budgets do not, so a sweep can be extended."""
    problem = sources.problem
    weights = {one.digest for found in sources.featurizers.values() for one in found.backbones}
    recipes = [one.model_dump() for one in plan.probes]
    settings = (recipes, list(plan.space.axes.items()), plan.kind, budget.early_stopping)
    rows = (problem.digests, problem.table, problem.targets, split)
    return fingerprint(settings, rows, sorted(weights))


def _run_trials(study: Study, bench: Bench, engine: Engine) -> None:
    if not study.left:
        return
    if engine.name == "ray":
        from orchestrator.sweeps.on_tune import run_on_tune

        uses_gpu = engine.device != "cpu" and any(
            make_learner(recipe).uses_gpu for recipe in study.search.probes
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
        _write_text(folder, TABLE, board.to_csv())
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
        _write_text(result.folder, name, text)


def _write_text(folder: str, name: str, text: str) -> None:
    storage.write_bytes(storage.join(folder, name), text.encode(errors="backslashreplace"))
