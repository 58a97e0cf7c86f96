"""`labelfleet predict`."""

from typing import Annotated

import typer

from jobs.flags import LabelNames, RunArgument, SkipBadImages, TopK, as_keywords
from orchestrator.data.options import DataOptions
from orchestrator.engines.resources import Resources


def predict(
    run: RunArgument,
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT...", help="Images, folders, or one data file.")
    ],
    columns: DataOptions,
    resources: Resources,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help=".csv, .parquet or .jsonl; default: stdout.")
    ] = None,
    top_k: TopK = None,
    imageclef: Annotated[
        bool, typer.Option("--imageclef", help="Write an ImageCLEF submission.")
    ] = False,
    label_names: LabelNames = None,
    skip_bad_images: SkipBadImages = False,
) -> None:
    """Label new images or rows."""
    from orchestrator import storage
    from orchestrator.data import writing
    from orchestrator.runs.manifest import load
    from workers.errors import UserError

    writing.check_output(out, imageclef)
    if out and storage.absolute(out) in map(storage.absolute, inputs):
        raise UserError(f"--out {out} is also the input, which would be lost; choose another name.")
    model = load(run)
    names = writing.read_label_names(label_names) if label_names else model.label_names
    blocks = model.predict_blocks(inputs, top_k, skip_bad_images, **as_keywords(columns, resources))
    rows = writing.write_predictions(blocks, out, imageclef=imageclef, names=names)
    if out:
        print(f"Wrote {rows:,} rows to {out}")
