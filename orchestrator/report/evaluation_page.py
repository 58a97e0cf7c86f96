"""The report of a run on labelled rows, whose parts the run's own report shares."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from labelfleet.orchestrator.data.dataset import Dataset
from labelfleet.orchestrator.report import label_figures, mistakes
from labelfleet.orchestrator.report.names import Names
from labelfleet.orchestrator.report.page import render
from labelfleet.orchestrator.report.pictures import thumbnails
from labelfleet.orchestrator.runs.run import StoredRun
from labelfleet.orchestrator.scoring.metrics import Evaluation

HEADLINES = {
    True: ("samples_f1", "micro_f1", "macro_f1", "map", "p_at_1"),
    False: ("hamming_score", "exact_match", "sub_exact_match", "macro_f1", "map"),
}
WORST_ROWS = 24


def headline_metrics(run: StoredRun) -> list[str]:
    usual = HEADLINES[run.fitted.schema.is_tags]
    return list(dict.fromkeys([run.summary["optimize"], *usual]))[: len(usual)]


def render_evaluation(
    run: StoredRun,
    data: Dataset,
    found: Evaluation,
    intervals: dict[str, list[float]],
    note: str,
    with_pictures: bool,
) -> str:
    paths = data.images if with_pictures else None
    return render(
        "evaluation.html",
        title=os.path.basename(data.source),
        run=os.path.basename(run.folder),
        note=note,
        found=found,
        intervals=intervals,
        headlines=headline_metrics(run),
        **sections(run, found, data.ids, paths, "True rows", WORST_ROWS),
    )


def sections(
    run: StoredRun,
    found: Evaluation,
    ids: Sequence[str],
    paths: Sequence[str] | None,
    rows_header: str,
    worst_rows: int = mistakes.EXAMPLES,
) -> dict[str, Any]:
    """What the template `sections.html` shows. `ids` and `paths` are those of the rows."""
    outcomes = found.outcomes
    assert outcomes is not None
    new = frozenset(run.summary.get("never_validated", ()))
    names = Names(outcomes.truth.schema, run.label_names, new)
    own, training = run.fitted.schema, np.zeros(names.schema.n_outputs, int)
    added_before = names.schema.offsets[own.owners] - own.offsets[own.owners]
    training[np.arange(own.n_outputs) + added_before] = run.fitted.counts
    best, worst = mistakes.best_and_worst(outcomes, worst=worst_rows)
    return {
        "names": names,
        "charts": [
            label_figures.frequency_chart(training, outcomes.counts),
            label_figures.precision_recall_chart(run.curve, outcomes.counts),
            mistakes.calibration_chart(outcomes),
        ],
        "targets": label_figures.target_table(names, found),
        "matrices": mistakes.confusion_matrices(outcomes, names),
        "confused": mistakes.confused_pairs(outcomes, names),
        "examples": {"Best predictions": best, "Worst predictions": worst},
        "ids": ids,
        "pictures": thumbnails(paths, (example.row for example in best + worst)),
        "outputs": label_figures.label_table(names, training, found, rows_header),
    }
