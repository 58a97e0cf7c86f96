"""`labelfleet review`."""

from typing import Annotated

import typer

from labelfleet.jobs.flags import DataArgument, RunArgument
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.workflows.options import SKIP_BAD_IMAGES


def review(
    run: RunArgument,
    data: DataArgument,
    out: Annotated[str, typer.Option(metavar="FILE", help=".csv, .parquet or .html.")],
    *,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a file that is no earlier review.")
    ] = False,
    skip_bad_images: Annotated[
        bool, typer.Option("--skip-bad-images", help=SKIP_BAD_IMAGES)
    ] = False,
    columns: DataOptions,
    resources: Resources,
) -> None:
    """List the labels that are likeliest to be wrong or missing."""
    from labelfleet.orchestrator.workflows import reviewing

    found = reviewing.review(
        run,
        data,
        out,
        overwrite=overwrite,
        skip_bad_images=skip_bad_images,
        columns=columns,
        resources=resources,
    )
    print(f"Wrote {out}: {len(found):,} doubtful labels, likeliest error first.")
