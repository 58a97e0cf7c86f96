"""`evaluate`: a run's metrics on labelled rows that it did not train on."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.orchestrator.pipeline.assessment import assess
from labelfleet.orchestrator.report.output_files import check_destination
from labelfleet.orchestrator.runs.run import StoredRun
from labelfleet.orchestrator.scoring.intervals import intervals, jackknife
from labelfleet.orchestrator.scoring.metrics import Evaluation
from labelfleet.orchestrator.scoring.operating_points import operating_figures
from labelfleet.orchestrator.workflows.decision_rule import decision_rule
from labelfleet.orchestrator.workflows.labelled_rows import LabelledRows
from labelfleet.orchestrator.workflows.options import PredictOptions, ReportOptions

log = logging.getLogger(__name__)

NO_REPORT = ReportOptions()


@dataclass(frozen=True, repr=False)
class RunEvaluation(Evaluation):
    intervals: dict[str, list[float]] = field(default_factory=dict)  # 95%: [low, high]
    operating_point: dict[str, float] = field(default_factory=dict)  # see `operating_figures`
    trained_rows: int | None = None  # of the file; None if the run cannot tell

    def to_json(self) -> dict[str, Any]:
        added = {"intervals": self.intervals, "trained_rows": self.trained_rows}
        return super().to_json() | self.operating_point | added


def evaluate(
    run: StoredRun,
    data: Any,
    options: PredictOptions,
    columns: DataOptions,
    resources: Resources,
    output: ReportOptions = NO_REPORT,
) -> RunEvaluation:
    deciding = replace(run.fitted, rule=decision_rule(run, options))
    if output.report:
        check_destination("--report", output.report, "evaluation", output.overwrite)
    with Workspace(resources) as workspace:
        rows = LabelledRows.read(run, data, columns, workspace, options.skip_bad_images)
        trained, note = int(rows.trained.sum()), ""
        if trained == len(rows):
            note = f"The run trained on all {trained:,} rows, so these figures flatter it."
            log.warning("%s Evaluate it on other rows.", note)
        elif trained:
            note = f"The run trained on {trained:,} of the {len(rows):,} rows; those are left out."
            log.info("%s", note)
            rows = rows.where(~rows.trained)
        found = assess(deciding, rows.scores(run.fitted, workspace), rows.truth, options.top_k)
    assert found.outcomes is not None
    result = RunEvaluation(
        **vars(found),
        intervals=intervals(found.metrics, jackknife(found, rows.groups)),
        operating_point=operating_figures(found.outcomes.counts),
        trained_rows=trained if run.knows_its_rows else None,
    )
    if output.report:
        from labelfleet.orchestrator.report.evaluation_page import render_evaluation

        if deciding.rule.floor:
            note += f" Only labels that score at least {deciding.rule.floor:g} are given."
        note += f" Each row gets its best {options.top_k} tags." if options.top_k else ""
        page = render_evaluation(run, rows.data, found, result.intervals, note, output.thumbnails)
        storage.write_text(output.report, page)
    return result
