"""`labelfleet train`."""

import json
from typing import Annotated, Any

import typer

from jobs.flags import (
    DataArgument,
    JsonFlag,
    LabelNames,
    RecipeFlags,
    SkipBadImages,
    Thumbnails,
    as_keywords,
)
from jobs.terminal import print_metrics
from orchestrator.data.options import DataOptions
from orchestrator.engines.resources import Resources


def train(
    data: DataArgument,
    out: Annotated[str, typer.Option(metavar="RUN", help="The run folder to write.")],
    recipe: RecipeFlags,
    columns: DataOptions,
    resources: Resources,
    valid: Annotated[
        str | None, typer.Option(metavar="DATA", help="Rows to validate on, never trained on.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a finished run.")] = False,
    skip_bad_images: SkipBadImages = False,
    label_names: LabelNames = None,
    thumbnails: Thumbnails = False,
    as_json: JsonFlag = False,
) -> None:
    """Train a model on labelled images or a table."""
    from orchestrator import training

    run = training.train(
        data,
        out,
        valid=valid,
        overwrite=overwrite,
        skip_bad_images=skip_bad_images,
        label_names=label_names,
        thumbnails=thumbnails,
        **recipe.keywords(),
        **as_keywords(columns, resources),
    )
    if as_json:
        print(json.dumps({"run": run.folder, **run.metrics, **run.summary}))
    else:
        print_summary(run.summary)
        print(f"Wrote {out}")


def print_summary(summary: dict[str, Any]) -> None:
    if summary["metrics"]:
        print(f"On {summary['reported_rows']:,} held-out rows that tuned nothing:")
        print_metrics({"model": summary["metrics"], "commonest": summary["baseline"]})
