"""`train`: from a data file to a run folder."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from orchestrator import storage
from orchestrator.config.recipe import Recipe
from orchestrator.data.writing import read_label_names
from orchestrator.engines import open_engine
from orchestrator.engines.base import Engine
from orchestrator.engines.resources import Resources
from orchestrator.features.cache import cache_folder
from orchestrator.methods.partitions import choose_labels
from orchestrator.methods.planning import make_learner
from orchestrator.pipeline import estimates
from orchestrator.pipeline.assessment import in_scope, validation_figures
from orchestrator.pipeline.dispatch import Store
from orchestrator.pipeline.fitted import Fitted
from orchestrator.pipeline.fitting import fit_model
from orchestrator.pipeline.problem import Problem, read_problem
from orchestrator.report import REPORT
from orchestrator.report.run_page import render_run
from orchestrator.runs.folder import claim
from orchestrator.runs.manifest import save_run
from orchestrator.runs.model_files import ModelFiles
from orchestrator.runs.run import Run
from orchestrator.settings import chosen_recipe, split_options
from workers.errors import UserError
from workers.features import Features
from workers.targets import Targets
from workers.units import Split

if TYPE_CHECKING:
    from orchestrator.features.featurizer import Featurizer


def train(
    data: storage.Location,
    out: storage.Location,
    *,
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
) -> Run:
    """Train on `data` and write the run folder `out`.

    `overrides` are dotted recipe keys. `options` are the command's other flags, such as
    `labels="tags"`, `engine="local"` or `cache="/data/cache"`.
    """
    start = time.monotonic()
    chosen = chosen_recipe(recipe, overrides, optimize, seed)
    if optimize and chosen.threshold is not None:
        raise UserError("--optimize has no effect with a fixed threshold; set threshold=null too.")
    columns, resources = split_options(options)
    names = read_label_names(label_names) if label_names else {}
    with claim(out, overwrite) as files:
        cache = cache_folder(resources.cache)
        problem = read_problem(data, chosen, columns, cache, valid, skip_bad_images)
        with workbench(problem, chosen, resources) as bench:
            fitted = fit_problem(problem, bench.features, chosen, bench.engine, files)
        facts = {"engine": bench.engine.name, "seconds": round(time.monotonic() - start, 1)}
        return finish_run(
            files, problem, chosen, fitted, bench.featurizer, names, facts, thumbnails
        )


@dataclass(frozen=True)
class Workbench:
    engine: Engine
    features: Features
    featurizer: "Featurizer | None"


@contextmanager
def workbench(
    problem: Problem, recipe: Recipe, resources: Resources, fits: int = 1
) -> Iterator[Workbench]:
    """An engine that suits `fits` fits of `recipe`, and the problem's features."""
    seconds = fits * fit_cost(problem, recipe)
    if problem.table is not None:
        with open_engine(resources, seconds) as engine:
            yield Workbench(engine, Features.of(problem.table), None)
        return
    # Only images need torch and timm, which take seconds to import.
    from orchestrator.features.featurizer import Featurizer, Images, stored_block

    featurizer = Featurizer.load(recipe.features, cache_folder(resources.cache))
    images, block = Images(problem.paths or [], problem.digests), stored_block(recipe)
    with open_engine(resources, seconds + featurizer.seconds(images, block)) as engine:
        yield Workbench(engine, featurizer.featurize(images, [block], engine)[0], featurizer)


def fit_cost(problem: Problem, recipe: Recipe) -> float:
    """The rough core-seconds of one fit. A bad base model, or too large a model, is refused."""
    make_learner(recipe)
    targets = learned_targets(problem, recipe)
    width = estimates.IMAGE_WIDTH if problem.table is None else problem.table.shape[1]
    estimates.check_memory(recipe, targets, width)
    filled = width if problem.table is None else problem.table.size // len(targets)
    return estimates.fit_seconds(recipe, targets, filled)


def learned_targets(problem: Problem, recipe: Recipe) -> Targets:
    targets = problem.targets
    if not targets.schema.is_tags:
        return targets
    seen = targets if problem.valid is None else targets.take(np.flatnonzero(~problem.valid))
    return targets.select(choose_labels(seen.counts(), recipe.labels, recipe.seed))


def fit_problem(
    problem: Problem,
    features: Features,
    recipe: Recipe,
    engine: Engine,
    store: Store | None = None,
    split: Split | None = None,
) -> Fitted:
    return fit_model(
        features,
        learned_targets(problem, recipe),
        recipe,
        engine,
        groups=problem.groups,
        valid=problem.valid,
        familiar=problem.familiar,
        store=store,
        split=split,
    )


def finish_run(
    files: ModelFiles,
    problem: Problem,
    recipe: Recipe,
    fitted: Fitted,
    featurizer: "Featurizer | None",
    label_names: dict[str, str],
    facts: dict[str, Any],
    thumbnails: bool = False,
) -> Run:
    """Measure a model that was fitted into `files`, and write the rest of its folder."""
    metric = recipe.metric(fitted.schema.is_tags)
    figures = validation_figures(fitted, in_scope(problem.targets, fitted.schema, recipe), metric)
    summary = problem.counts() | facts | {"optimize": metric, "metrics": {}, "baseline": {}}
    summary |= {"tried": fitted.tried, "skipped_images": problem.skipped}
    if figures:
        model, baseline = figures
        summary |= {"metrics": model.metrics, "baseline": baseline.metrics}
        summary |= {"reported_rows": model.rows, model.details_key: model.details}
    backbones = []
    if featurizer is not None:
        from orchestrator.runs.backbones import remember_backbone

        used = featurizer.precisions_used
        backbones = [remember_backbone(b, used[b.digest], files) for b in featurizer.backbones]
    layout = problem.data.layout
    run = Run(
        files.folder, recipe, fitted, problem.encoder, layout, backbones, label_names, summary
    )
    save_run(run, {REPORT: render_run(run, problem, thumbnails=thumbnails)})
    return run
