"""The report of one run."""

import os
from typing import Any

from labelfleet.orchestrator.config.loading import vary
from labelfleet.orchestrator.methods.table import method_of
from labelfleet.orchestrator.pipeline.problem import Problem
from labelfleet.orchestrator.report import training_charts
from labelfleet.orchestrator.report.evaluation_page import headline_metrics, sections
from labelfleet.orchestrator.report.label_figures import label_table
from labelfleet.orchestrator.report.names import Names
from labelfleet.orchestrator.report.page import render
from labelfleet.orchestrator.runs.run import StoredRun
from labelfleet.orchestrator.scoring.metrics import Evaluation


def render_run(
    run: StoredRun, problem: Problem, found: Evaluation | None, *, thumbnails: bool = False
) -> str:
    """The page of a run that has just been fitted to `problem`. `found` is of its reported rows."""
    fitted, held = run.fitted, run.fitted.held_out
    noun = "labels" if fitted.schema.is_tags else "targets"
    if found and held:
        rows, ids = held.rows[held.reported].tolist(), problem.ids
        images = problem.images if thumbnails else None
        paths = images and [images.paths[row] for row in rows]
        shown = sections(run, found, [ids[row] for row in rows], paths or None, "Held-out rows")
    else:
        names = Names(fitted.schema, run.label_names)
        shown = {"names": names, "outputs": label_table(names, fitted.counts, None, "")}
    shown["charts"] = [
        *shown.get("charts", ()),
        training_charts.threshold_curve(fitted.rule),
        training_charts.learning_curves(fitted.members),
        *training_charts.task_charts(fitted.members[0], noun),
    ]
    return render(
        "run.html",
        title=os.path.basename(problem.data.source),
        model=" and ".join(_describe(run, m.changes) for m in fitted.members),
        backbones=[backbone["name"] for backbone in run.backbones],
        noun=noun,
        summary=run.summary,
        headlines=headline_metrics(run),
        tried=[(_describe(run, one["changes"]), one) for one in fitted.tried],
        recipe=run.recipe_yaml(),
        **shown,
    )


def _describe(run: StoredRun, changes: dict[str, Any]) -> str:
    return method_of(vary(run.recipe, changes)).description
