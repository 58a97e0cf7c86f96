"""`labelfleet evaluate`."""

import json

from labelfleet.jobs.flags import DataArgument, JsonFlag, RunArgument
from labelfleet.jobs.terminal import print_metrics
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.workflows.options import PredictOptions


def evaluate(
    run: RunArgument,
    data: DataArgument,
    *,
    options: PredictOptions,
    columns: DataOptions,
    resources: Resources,
    as_json: JsonFlag = False,
) -> None:
    """Measure a run on labelled data."""
    from labelfleet.orchestrator.runs.manifest import load_run
    from labelfleet.orchestrator.workflows import evaluation

    result = evaluation.evaluate(load_run(run), data, options, columns, resources)
    if as_json:
        print(json.dumps(result.to_json()))
    else:
        print_metrics({f"{result.rows:,} rows": result.metrics})
