"""`labelfleet train`."""

import json
from typing import Annotated, Any

import typer

from labelfleet.jobs.flags import DataArgument, JsonFlag
from labelfleet.jobs.terminal import print_metrics
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.workflows.options import RecipeOptions, TrainOptions


def train(
    data: DataArgument,
    out: Annotated[str, typer.Option(metavar="RUN", help="The run folder to write.")],
    *,
    recipe: RecipeOptions,
    options: TrainOptions,
    columns: DataOptions,
    resources: Resources,
    as_json: JsonFlag = False,
) -> None:
    """Train a model on labelled images or a table."""
    from labelfleet.orchestrator.workflows import training

    run = training.train(
        data, out, recipe=recipe, options=options, columns=columns, resources=resources
    )
    if as_json:
        print(json.dumps({"run": run.folder, **run.metrics, **run.summary}))
    else:
        print_summary(run.summary)
        print(f"Wrote {out}")


def print_summary(summary: dict[str, Any]) -> None:
    if summary["metrics"]:
        print(f"On {summary['reported_rows']:,} held-out rows that tuned nothing:")
        columns = {"model": summary["metrics"], "commonest": summary["baseline"]}
        print_metrics(columns, summary.get("intervals"))
