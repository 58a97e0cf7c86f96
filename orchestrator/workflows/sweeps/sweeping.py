"""`sweep`: from a data file and a space to a leaderboard and the best run."""

import json
import logging
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.config.effect import check_keys_for_data
from labelfleet.orchestrator.config.loading import load_recipe, to_yaml
from labelfleet.orchestrator.config.recipe import ImageFeatures, Recipe
from labelfleet.orchestrator.data.dataset import Dataset
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.engines.experiment import Experiment
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.features.cache import Cache
from labelfleet.orchestrator.features.featurizer import Featurizer
from labelfleet.orchestrator.features.tables.encoding import tables_name
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.orchestrator.methods.table import method_of
from labelfleet.orchestrator.pipeline.fitting import choose_split
from labelfleet.orchestrator.pipeline.input_fitting import fit_inputs
from labelfleet.orchestrator.pipeline.label_names import with_new_labels
from labelfleet.orchestrator.pipeline.problem import Problem, read_problem, rows_seen_by_backbone
from labelfleet.orchestrator.pipeline.splitting import FEWEST_GROUPS
from labelfleet.orchestrator.report import REPORT
from labelfleet.orchestrator.report.sweep_page import render_sweep
from labelfleet.orchestrator.runs.leaderboard import Leaderboard, Sweep
from labelfleet.orchestrator.runs.model_files import MANIFEST, RUN_FOLDER, ModelFiles
from labelfleet.orchestrator.storage.fingerprint import fingerprint
from labelfleet.orchestrator.storage.folders import FolderKind, claim
from labelfleet.orchestrator.workflows.options import RecipeOptions, TrainOptions
from labelfleet.orchestrator.workflows.sweeps.recipes import BaseRecipe
from labelfleet.orchestrator.workflows.sweeps.search import Search, SearchOptions
from labelfleet.orchestrator.workflows.sweeps.space import read_space
from labelfleet.orchestrator.workflows.sweeps.study import TRIAL_FILE, TRIALS, Study
from labelfleet.orchestrator.workflows.sweeps.trial import TrialRunner
from labelfleet.orchestrator.workflows.training import RunWriter
from labelfleet.workers.errors import UserError
from labelfleet.workers.features import Features
from labelfleet.workers.units import Split

log = logging.getLogger(__name__)

BEST, BEST_RECIPE, TABLE, SUMMARY = "best", "best.yaml", "trials.csv", "sweep.json"
FAILURES_NAMED = 20
SWEEP_FOLDER = FolderKind(
    "a finished sweep",
    finished=(SUMMARY, f"{BEST}/{MANIFEST}"),
    unfinished=f"{TRIALS}/{TRIAL_FILE.pattern}",
    leftovers=r"tensorboard/.*|mlflow\.db.*",
)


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
    _check_tracking(search.track, out, resources)
    base, writer = BaseRecipe(load_recipe(recipe.recipe), recipe.settings), RunWriter(options)
    plan = None if search.space is None else Search(base, read_space(search.space), search)
    with claim(out, SWEEP_FOLDER, options.overwrite) as folder, Workspace(resources) as workspace:
        first, given = plan.probes[0] if plan else base.common, (data, options.valid)
        problem = read_problem(given, first, columns, workspace, options.skip_bad_images)
        kind = {"has_images": problem.images is not None, "is_tags": problem.targets.schema.is_tags}
        plan = plan or Search(*base.with_default_space(**kind), search, with_default=True)
        for one in (base.start, *plan.probes):
            check_keys_for_data(one, **kind)
        split = common_split(problem, plan.probes)
        inputs = _Inputs(problem, plan.recipes, workspace.cache)
        for one in plan.recipes:  # refused now, and not after the trials
            with_new_labels(problem, inputs.featurizers[one.features], one, writer.names)
        # Budgets are no part of the name, so that a sweep can be extended.
        recipes, axes = [one.model_dump() for one in plan.probes], list(plan.space.axes.items())
        name = fingerprint(recipes, axes, plan.kind, search.early_stopping, inputs.name(), split)
        study = Study(plan, search.time_budget, folder, name)
        if study.others and not study.trials and not options.overwrite:
            raise UserError(
                f"{out} holds {study.others} trials of an unfinished sweep with other data or "
                "settings. Repeat its command to resume it, or add --overwrite to start again."
            )
        cost = sum(map(problem.fit_seconds, plan.probes)) / len(plan.probes)
        total = cost * len(study.waiting) + inputs.seconds()
        engine = workspace.engine(math.inf if search.track else total)
        features = inputs.features(engine)
        labels = replace(problem, data=Dataset("", [], None), files=[], encoder=None)
        _run_trials(study, TrialRunner(plan.base, labels, split, features), search, folder, engine)
        board = Leaderboard(base.common.metric(kind["is_tags"]), plan.space.axes, study.ranking())
        _check_any_succeeded(board, folder)
        log.info("Fitting the winner: %s.", board.trials[0].name)
        winner = plan.base.recipe(board.trials[0].point)
        # The trials may repay starting Ray's processes where the winner's one fit does not.
        engine, featurizer = workspace.engine(cost), inputs.featurizers[winner.features]
        problem = with_new_labels(problem, featurizer, winner, writer.names)
        with claim(storage.join(folder, BEST), RUN_FOLDER, overwrite=True) as run:
            fitted, featurizer = fit_inputs(
                problem, featurizer, winner, engine, writer.names, ModelFiles(run), split
            )
            best = writer.write(run, problem, winner, fitted, featurizer, engine)
        result = Sweep(folder, board, best, int(split.tuning.sum()), best.summary["seconds"])
        _write(result, problem.data.source)
        if options.overwrite:
            study.delete_others()
        return result


def _check_tracking(track: str | None, out: storage.Location, resources: Resources) -> None:
    if track and resources.engine == "local":
        raise UserError("--track needs Ray Tune; leave out --engine local.")
    if track == "mlflow" and storage.is_uri(out) and not os.environ.get("MLFLOW_TRACKING_URI"):
        raise UserError(f"MLflow cannot keep its database in {out}; set MLFLOW_TRACKING_URI.")


def common_split(problem: Problem, recipes: Sequence[Recipe]) -> Split:
    """As many folds as the slowest of `recipes` can afford."""
    # A row that tuned any trial's backbone is held out for none.
    distinct = {one.features: one for one in recipes}.values()
    seen = [mask for one in distinct if (mask := rows_seen_by_backbone(problem, one)) is not None]
    rows = replace(problem.rows, seen_by_backbone=np.logical_or.reduce(seen) if seen else None)
    split = choose_split(list(recipes), problem.learned_targets(recipes[0]), rows)
    if not split.tuning.any() or not split.reported.any():
        raise UserError(
            f"{problem.data.source} has too few rows to compare trials on: a sweep must hold out "
            f"at least two, of at least {FEWEST_GROUPS} distinct rows or groups. Use `train`."
        )
    return split


class _Inputs:
    """The features that some recipes read. Each backbone runs once, for all channel blocks."""

    def __init__(self, problem: Problem, recipes: Sequence[Recipe], cache: Cache) -> None:
        self.problem = problem
        self.blocks = {
            settings: sorted({one.channel_block for one in recipes if one.features == settings})
            for settings in dict.fromkeys(one.features for one in recipes)
        }
        self.featurizers = {s: Featurizer.load(problem.encoder, s, cache) for s in self.blocks}

    def name(self) -> str:
        images, encoder = self.problem.images, self.problem.encoder
        loaded = [one.backbones for one in self.featurizers.values() if one.backbones]
        weights = sorted({one.digest for found in loaded for one in found.backbones})
        tables = encoder and tables_name(encoder, [file.table for file in self.problem.files])
        return fingerprint(images and images.digests, tables, self.problem.targets, weights)

    def seconds(self) -> float:
        return sum(
            max(featurizer.seconds(self.problem.files, block) for block in self.blocks[settings])
            for settings, featurizer in self.featurizers.items()
        )

    def features(self, engine: Engine) -> dict[tuple[ImageFeatures, int], Features]:
        features = {}
        for settings, blocks in self.blocks.items():
            found = self.featurizers[settings].featurize_blocks(self.problem.files, blocks, engine)
            for block, one in zip(blocks, found, strict=True):
                features[settings, block] = engine.share_features(one)
        return features


def _run_trials(
    study: Study, runner: TrialRunner, options: SearchOptions, folder: str, engine: Engine
) -> None:
    experiment = Experiment(
        runner,
        study.suggest,
        study.report,
        trials=len(study.waiting),
        uses_gpu=any(method_of(one).learner().uses_gpu for one in study.search.probes),
        early_stopping=options.early_stopping,
        earlier_curves=[trial.curve for trial in study.trials.values()],
        track=options.track,
        folder=folder,
    )
    if experiment.trials:
        engine.run_trials(experiment)


def _check_any_succeeded(board: Leaderboard, folder: str) -> None:
    if board.trials[0].status != "failed":
        return
    if not storage.is_file(storage.join(folder, SUMMARY)):  # or it is an earlier sweep's table
        storage.write_text(storage.join(folder, TABLE), board.to_csv())
    listed = "".join(f"\n  {one.name}: {one.error}" for one in board.failures[:FAILURES_NAMED])
    raise UserError(f"No trial succeeded; all {len(board.trials)} failed.{listed}")


def _write(result: Sweep, source: str) -> None:
    recipe = to_yaml(result.best.recipe, [] if result.best.backbones else ["features"])
    texts = {
        TABLE: result.leaderboard.to_csv(),
        BEST_RECIPE: recipe,
        REPORT: render_sweep(result, source, recipe),
        SUMMARY: json.dumps(result.to_json(), indent=1),  # last: it marks the sweep as finished
    }
    for name, text in texts.items():
        storage.write_text(storage.join(result.folder, name), text)
