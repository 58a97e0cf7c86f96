"""`labelfleet evaluate`."""

import json

from jobs.flags import DataArgument, JsonFlag, RunArgument, SkipBadImages, TopK, as_keywords
from jobs.terminal import print_metrics
from orchestrator.data.options import DataOptions
from orchestrator.engines.resources import Resources


def evaluate(
    run: RunArgument,
    data: DataArgument,
    columns: DataOptions,
    resources: Resources,
    top_k: TopK = None,
    skip_bad_images: SkipBadImages = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure a run on labelled data."""
    from orchestrator.runs.manifest import load

    result = load(run).evaluate(data, top_k, skip_bad_images, **as_keywords(columns, resources))
    if as_json:
        print(json.dumps(result.to_json()))
    else:
        print_metrics({f"{result.rows:,} rows": result.metrics})
