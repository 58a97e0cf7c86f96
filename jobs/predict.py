"""`labelfleet predict`."""

from typing import Annotated

import typer

from labelfleet.jobs.flags import RunArgument
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.workflows.options import LABEL_NAMES, PredictOptions


def predict(
    run: RunArgument,
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT...", help="Images, folders, or one data file.")
    ],
    *,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help=".csv, .parquet or .jsonl; default: stdout.")
    ] = None,
    imageclef: Annotated[
        bool, typer.Option("--imageclef", help="Write an ImageCLEF submission.")
    ] = False,
    label_names: Annotated[str | None, typer.Option(metavar="FILE", help=LABEL_NAMES)] = None,
    options: PredictOptions,
    columns: DataOptions,
    resources: Resources,
) -> None:
    """Label new images or rows."""
    from labelfleet.orchestrator import storage
    from labelfleet.orchestrator.data import writing
    from labelfleet.orchestrator.runs.manifest import load_run
    from labelfleet.orchestrator.workflows.prediction import predict_blocks
    from labelfleet.workers.errors import UserError

    writing.check_output(out, imageclef)
    if out and storage.absolute(out) in map(storage.absolute, inputs):
        raise UserError(f"--out {out} is also the input, which would be lost; choose another name.")
    model = load_run(run)
    names = writing.read_label_names(label_names) if label_names else model.label_names
    blocks = predict_blocks(model, inputs, options, columns, resources)
    rows = writing.write_predictions(blocks, out, imageclef=imageclef, names=names)
    if out:
        print(f"Wrote {rows:,} rows to {out}")
