"""Each label's figures, as a table and as charts."""

import json
from typing import Any

import numpy as np

from labelfleet.orchestrator.report.charts import Axis, Chart, Series
from labelfleet.orchestrator.report.names import Names
from labelfleet.orchestrator.report.page import Table, fraction
from labelfleet.orchestrator.scoring.counts import Counts
from labelfleet.orchestrator.scoring.metrics import Evaluation
from labelfleet.orchestrator.scoring.operating_points import Curve, operating_figures

FIGURES = {"precision": "Precision", "recall": "Recall", "f1": "F1", "auroc": "AUROC"}
FREQUENCY_BINS = 8
MOST_LABELS, MOST_TABLE_BYTES = 25_000, 3_000_000


def label_table(names: Names, training: np.ndarray, found: Evaluation | None, rows: str) -> Table:
    """The commonest labels. `training` counts each output's rows, and `rows` heads the support."""
    is_tags = names.schema.is_tags
    with_ids = is_tags and bool(names.label_names)
    headers = ["Label" if is_tags else "Class", *["Id"] * with_ids, "Training rows"]
    headers += [rows, "Predicted", *FIGURES.values()] if found else []
    support = found.outcomes.counts.label_true if found and found.outcomes else 0
    lines = []
    for output in np.argsort(-(training + support), kind="stable")[:MOST_LABELS].tolist():
        parts = names.parts(output)
        name = names.output(output) + " (never validated)" * (parts[0] in names.new)
        lines.append([name, *parts[:with_ids], str(training[output])])
        if found:
            own = found.details.get(parts[0], {})
            lines[-1] += _figures(own if is_tags else own["classes"][parts[1]])
    while len(json.dumps(lines)) > MOST_TABLE_BYTES:
        del lines[len(lines) * 3 // 4 :]
    return Table(headers, lines, range(1 + with_ids))


def _figures(own: dict[str, Any]) -> list[str]:
    # A label that was neither true nor predicted has no figures; zeros would blame the model.
    if not (own.get("support") or own.get("predicted")):
        return ["0", "0", *[""] * len(FIGURES)]
    return [str(own["support"]), str(own["predicted"]), *(fraction(own[key]) for key in FIGURES)]


def target_table(names: Names, found: Evaluation) -> Table | None:
    if found.is_tags:
        return None
    rows = [
        [names.readable(name), str(len(own["classes"])), fraction(own["accuracy"])]
        for name, own in found.details.items()
    ]
    return Table(["Target", "Classes", "Accuracy"], rows)


def frequency_chart(training: np.ndarray, counts: Counts) -> Chart | None:
    seen, noun = np.flatnonzero(counts.label_true), "label" if counts.is_tags else "class"
    if not len(seen):
        return None
    rows, f1 = np.maximum(training[seen], 1), counts.label_f1[seen]
    x = Axis.of_counts(f"training rows of the {noun}", rows)
    bins = np.digitize(rows, np.geomspace(x.low, x.high, FREQUENCY_BINS + 1))
    groups = [bins == one for one in np.unique(bins)]
    middles = [np.exp(np.log(rows[group]).mean()) for group in groups]
    series = [
        Series("dots", rows, f1, "first faint" if len(seen) > 40 else "first"),
        Series("line", middles, [f1[group].mean() for group in groups], "second", "mean"),
    ]
    note = f"A dot for each {noun} that these rows have."
    return Chart(f"F1 against {noun} frequency", note, x, Axis.linear("F1", 1), series)


def precision_recall_chart(curve: Curve | None, counts: Counts) -> Chart | None:
    if curve is None:
        return None
    point, steady = operating_figures(counts), curve.steady
    series = [
        Series("line", curve.recall[steady], curve.precision[steady], "first", "each threshold"),
        Series("dots", [point["micro_recall"]], [point["micro_precision"]], "second", "these rows"),
    ]
    note = "The line is of the run's held-out rows; --min-precision and --min-recall choose on it."
    x, y = Axis.linear("recall", 1), Axis.linear("precision", 1)
    return Chart("Precision against recall", note, x, y, series)
