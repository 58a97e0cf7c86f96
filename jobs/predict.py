"""`labelfleet predict`."""

from typing import Annotated

import typer

from labelfleet.jobs.flags import RunArgument
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.workflows.options import OutputOptions, PredictOptions


def predict(
    run: RunArgument,
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT...", help="Images, folders, or one data file.")
    ],
    *,
    output: OutputOptions,
    options: PredictOptions,
    columns: DataOptions,
    resources: Resources,
) -> None:
    """Label new images or rows."""
    from labelfleet.orchestrator.runs.manifest import load_run
    from labelfleet.orchestrator.workflows.prediction import predict_to_file

    rows = predict_to_file(load_run(run), inputs, output, options, columns, resources)
    if output.out:
        print(f"Wrote {rows:,} rows to {output.out}")
