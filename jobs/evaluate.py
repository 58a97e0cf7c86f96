"""`labelfleet evaluate`."""

import json

from labelfleet.jobs.flags import DataArgument, JsonFlag, RunArgument
from labelfleet.jobs.terminal import print_metrics
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.workflows.options import PredictOptions, ReportOptions


def evaluate(
    run: RunArgument,
    data: DataArgument,
    *,
    options: PredictOptions,
    output: ReportOptions,
    columns: DataOptions,
    resources: Resources,
    as_json: JsonFlag = False,
) -> None:
    """Measure a run on labelled data."""
    from labelfleet.orchestrator.runs.manifest import load_run
    from labelfleet.orchestrator.workflows import evaluation

    result = evaluation.evaluate(load_run(run), data, options, columns, resources, output)
    if as_json:
        print(json.dumps(result.to_json()))
        return
    print_metrics({f"{result.rows:,} rows": result.metrics}, result.intervals)
    precision, recall, answered = result.operating_point.values()
    if result.is_tags:
        print(
            f"{precision:.1%} of the given tags are right, and {recall:.1%} of the true ones are "
            f"found. {answered:.1%} of the rows get a tag."
        )
    elif answered < 1:
        print(
            f"{answered:.1%} of the targets are answered, and {precision:.1%} of those are right."
        )
    if output.report:
        print(f"Wrote {output.report}")
