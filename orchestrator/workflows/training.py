"""`train`: from labelled data to a run folder."""

import time
from typing import Any

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.writing import read_label_names, read_new_labels
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.features.featurizer import Featurizer
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.orchestrator.pipeline.assessment import in_scope, validation_figures
from labelfleet.orchestrator.pipeline.fitted import Fitted
from labelfleet.orchestrator.pipeline.input_fitting import fit_inputs
from labelfleet.orchestrator.pipeline.label_names import LabelNames, with_new_labels
from labelfleet.orchestrator.pipeline.problem import Problem, read_problem
from labelfleet.orchestrator.report import REPORT
from labelfleet.orchestrator.report.run_page import render_run
from labelfleet.orchestrator.runs.manifest import save_run
from labelfleet.orchestrator.runs.model_files import RUN_FOLDER, ModelFiles
from labelfleet.orchestrator.scoring.intervals import intervals, jackknife
from labelfleet.orchestrator.scoring.operating_points import Curve
from labelfleet.orchestrator.storage.folders import claim
from labelfleet.orchestrator.workflows.options import RecipeOptions, TrainOptions
from labelfleet.orchestrator.workflows.overlap import record_rows
from labelfleet.orchestrator.workflows.run import Run
from labelfleet.workers.errors import UserError


def train(
    data: Any,
    out: storage.Location,
    *,
    recipe: RecipeOptions,
    options: TrainOptions,
    columns: DataOptions,
    resources: Resources,
) -> Run:
    """Train on a label file or a table in memory, and write the run folder `out`."""
    chosen, writer = recipe.load(), RunWriter(options)
    if recipe.optimize and chosen.threshold is not None:
        raise UserError("--optimize has no effect with a fixed threshold; set threshold=null too.")
    with claim(out, RUN_FOLDER, options.overwrite) as folder, Workspace(resources) as workspace:
        sources = (data, options.valid)
        problem = read_problem(sources, chosen, columns, workspace, options.skip_bad_images)
        featurizer, engine = prepare(problem, chosen, workspace)
        names, files = writer.names, ModelFiles(folder)
        problem = with_new_labels(problem, featurizer, chosen, names)
        fitted, featurizer = fit_inputs(problem, featurizer, chosen, engine, names, files)
        return writer.write(folder, problem, chosen, fitted, featurizer, engine)


def prepare(
    problem: Problem, recipe: Recipe, workspace: Workspace, fits: int = 1
) -> tuple[Featurizer, Engine]:
    """The recipe's featurizer, and an engine that suits its work and that of so many fits."""
    seconds = fits * problem.fit_seconds(recipe)
    featurizer = Featurizer.load(problem.encoder, recipe.features, workspace.cache)
    seconds += featurizer.seconds(problem.files, recipe.channel_block)
    return featurizer, workspace.engine(seconds)


class RunWriter:
    """Made before the work starts, to time it and to refuse a bad file of label names."""

    def __init__(self, options: TrainOptions) -> None:
        self.start, self.thumbnails = time.monotonic(), options.thumbnails
        self.label_names = read_label_names(options.label_names) if options.label_names else {}
        new = read_new_labels(options.new_labels) if options.new_labels else []
        self.names = LabelNames(self.label_names, new)

    def write(
        self,
        folder: str,
        problem: Problem,
        recipe: Recipe,
        fitted: Fitted,
        featurizer: Featurizer,
        engine: Engine,
    ) -> Run:
        """Measure a model that was fitted into `folder`, and write the rest of the run."""
        metric = recipe.metric(fitted.schema.is_tags)
        summary = problem.counts() | {"engine": engine.name}
        summary |= {"seconds": round(time.monotonic() - self.start, 1), "optimize": metric}
        summary |= {"metrics": {}, "intervals": {}, "baseline": {}, "tried": fitted.tried}
        summary |= {"skipped_images": list(problem.skipped)}
        if self.names.new:
            counts = dict(zip(fitted.schema.names, fitted.counts, strict=True))
            summary["never_validated"] = [name for name in self.names.new if not counts[name]]
        truth = in_scope(problem.targets, fitted.schema, recipe)
        model = curve = None
        if (figures := validation_figures(fitted, truth, metric)) and (held := fitted.held_out):
            model, baseline = figures
            groups = problem.rows.groups[held.rows[held.reported]]
            summary["intervals"] = intervals(model.metrics, jackknife(model, groups))
            summary |= {"metrics": model.metrics, "baseline": baseline.metrics}
            summary |= {"reported_rows": model.rows, model.details_key: model.details}
            curve = Curve.of(held.scores, truth.take(held.rows), fitted.rule, fitted.schema)
        backbones, files = [], ModelFiles(folder)
        if featurizer.backbones is not None:
            from labelfleet.orchestrator.runs.backbones import save_backbone

            used = featurizer.backbones.precisions_used
            backbones = [
                save_backbone(b, used[b.digest], files) for b in featurizer.backbones.backbones
            ]
        described = (problem.data.layout, backbones, self.label_names, summary)
        added: dict[str, Any] = {"knows_its_rows": True, "curve": curve}
        run = Run(folder, recipe, fitted, featurizer.encoder, *described, **added)
        page = render_run(run, problem, model, thumbnails=self.thumbnails)
        save_run(run, record_rows(problem, featurizer, engine), {REPORT: page})
        return run
