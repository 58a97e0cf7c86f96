"""`labelfleet export`."""

from typing import Annotated

import typer

from labelfleet.jobs.flags import RunArgument
from labelfleet.orchestrator.workflows.options import PredictOptions


def export(
    run: RunArgument,
    out: Annotated[str, typer.Option(metavar="FILE", help="The .onnx file to write.")],
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a file that is no earlier export.")
    ] = False,
    *,
    options: PredictOptions,
) -> None:
    """Write a run as one ONNX file, which needs neither labelfleet nor torch."""
    from labelfleet.orchestrator.runs.manifest import load_run
    from labelfleet.orchestrator.workflows.export import exporting

    print(exporting.export(load_run(run), out, options, overwrite))
