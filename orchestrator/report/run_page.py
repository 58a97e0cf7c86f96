"""The report of one run."""

import os
from typing import Any

import numpy as np

from labelfleet.orchestrator.config.loading import to_yaml, vary
from labelfleet.orchestrator.methods.table import method_of
from labelfleet.orchestrator.pipeline.problem import Problem
from labelfleet.orchestrator.report import outcomes, training_charts
from labelfleet.orchestrator.report.charts import Axis, Chart, Series
from labelfleet.orchestrator.report.page import Table, fraction, render
from labelfleet.orchestrator.runs.run import StoredRun
from labelfleet.workers.targets import Schema

HEADLINES = {
    True: ("samples_f1", "micro_f1", "macro_f1", "map", "p_at_1"),
    False: ("hamming_score", "exact_match", "sub_exact_match", "macro_f1", "map"),
}
FIGURES = {"precision": "Precision", "recall": "Recall", "f1": "F1", "auroc": "AUROC"}
FREQUENCY_BINS = 8


def render_run(run: StoredRun, problem: Problem, *, thumbnails: bool = False) -> str:
    """The page of a run that has just been fitted to `problem`."""
    fitted, summary = run.fitted, run.summary
    is_tags = fitted.schema.is_tags
    noun = "labels" if is_tags else "targets"
    figures = _output_figures(run)
    reported = _reported(run, problem, thumbnails)
    charts = [
        _frequency_chart(fitted.counts, figures, "label" if is_tags else "class"),
        reported.pop("calibration", None),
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
        summary=summary,
        headlines=headline_metrics(run),
        charts=[chart for chart in charts if chart],
        targets=None if is_tags or not figures else _target_table(run),
        outputs=_output_table(run, figures),
        tried=[(_describe(run, one["changes"]), one) for one in fitted.tried],
        recipe=to_yaml(run.recipe, [] if run.backbones else ["features"]),
        **reported,
    )


def _describe(run: StoredRun, changes: dict[str, Any]) -> str:
    return method_of(vary(run.recipe, changes)).description


def headline_metrics(run: StoredRun) -> list[str]:
    usual = HEADLINES[run.fitted.schema.is_tags]
    return list(dict.fromkeys([run.summary["optimize"], *usual]))[: len(usual)]


def _readable(run: StoredRun, names: Any) -> list[str]:
    return [run.label_names.get(name, name) for name in names]


def _output_names(run: StoredRun, schema: Schema) -> list[str]:
    targets = _readable(run, schema.names)
    if schema.classes is None:
        return targets
    pairs = zip(targets, schema.classes, strict=True)
    return [f"{target}: {name}" for target, names in pairs for name in _readable(run, names)]


def _output_figures(run: StoredRun) -> list[dict[str, Any]]:
    """Of each of the model's outputs; none if no rows were held out."""
    schema = run.fitted.schema
    if not run.summary["metrics"]:
        return []
    if schema.classes is None:
        return [run.summary["per_label"][name] for name in schema.names]
    pairs = zip(schema.names, schema.classes, strict=True)
    return [run.summary["per_target"][t]["classes"][c] for t, classes in pairs for c in classes]


def _output_table(run: StoredRun, figures: list[dict[str, Any]]) -> Table:
    schema, counts = run.fitted.schema, run.fitted.counts
    headers = ["Label" if schema.is_tags else "Class"]
    columns = [_output_names(run, schema)]
    if schema.is_tags and run.label_names:
        headers.append("Id")
        columns.append(list(schema.names))
    text_columns = list(range(len(headers)))
    headers.append("Training rows")
    columns.append(list(map(str, counts.tolist())))
    if figures:
        headers += ["Held-out rows", "Predicted", *FIGURES.values()]
        columns += [[str(one[key]) for one in figures] for key in ("support", "predicted")]
        # A label that was neither true nor predicted has no figures; zeros would blame the model.
        met = [one if one["support"] or one["predicted"] else {} for one in figures]
        columns += [[fraction(one.get(key)) for one in met] for key in FIGURES]
    rows = list(map(list, zip(*columns, strict=True)))
    return Table(headers, [rows[i] for i in np.argsort(-counts, kind="stable")], text_columns)


def _target_table(run: StoredRun) -> Table:
    rows = [
        [run.label_names.get(name, name), str(len(own["classes"])), fraction(own["accuracy"])]
        for name, own in run.summary["per_target"].items()
    ]
    return Table(["Target", "Classes", "Accuracy"], rows)


def _frequency_chart(counts: np.ndarray, figures: list[dict[str, Any]], noun: str) -> Chart | None:
    seen = [output for output, own in enumerate(figures) if own["support"]]
    if not seen:
        return None
    counts, f1 = np.maximum(counts[seen], 1), np.array([figures[output]["f1"] for output in seen])
    x = Axis.of_counts(f"training rows of the {noun}", counts)
    bins = np.digitize(counts, np.geomspace(x.low, x.high, FREQUENCY_BINS + 1))
    groups = [bins == one for one in np.unique(bins)]
    middles = [np.exp(np.log(counts[group]).mean()) for group in groups]
    series = [
        Series("dots", counts, f1, "first faint" if len(seen) > 40 else "first"),
        Series("line", middles, [f1[group].mean() for group in groups], "second", "mean"),
    ]
    note = f"A dot for each {noun} that the held-out rows have."
    return Chart(f"F1 against {noun} frequency", note, x, Axis.linear("F1", 1), series)


def _reported(run: StoredRun, problem: Problem, thumbnails: bool) -> dict[str, Any]:
    """The parts of the page that need the held-out scores."""
    fitted, held = run.fitted, run.fitted.held_out
    if held is None:
        return {"matrices": [], "examples": {}}
    rows, scores = held.rows[held.reported], held.scores[held.reported]
    truth = problem.targets.take(rows)
    if truth.schema.is_tags:  # the labels that the figures count, with the model's own first
        places = {name: column for column, name in enumerate(truth.schema.names)}
        truth = truth.select(np.array([places[name] for name in run.summary["per_label"]]))
    lacking = truth.schema.n_outputs - fitted.schema.n_outputs
    decided = outcomes.Outcomes(
        scores, np.pad(fitted.decide(scores), ((0, 0), (0, lacking))), truth
    )
    matrices = []
    if truth.schema.classes is not None:
        classes = _readable(run, [name for names in truth.schema.classes for name in names])
        matrices = outcomes.confusion_matrices(decided, _readable(run, truth.schema.names), classes)
    best, worst = outcomes.best_and_worst(decided)
    shown = {example.row: rows[example.row] for example in best + worst}
    ids = problem.ids
    paths = problem.images.paths if thumbnails and problem.images else None
    return {
        "calibration": outcomes.calibration_chart(decided),
        "matrices": matrices,
        "examples": {"Best predictions": best, "Worst predictions": worst},
        "names": _output_names(run, truth.schema),
        "ids": {place: ids[row] for place, row in shown.items()},
        "pictures": {at: paths and outcomes.thumbnail(paths[row]) for at, row in shown.items()},
    }
