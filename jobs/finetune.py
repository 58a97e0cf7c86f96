"""`labelfleet finetune`."""

import json
import shlex
from typing import Annotated

import typer

from jobs.flags import JsonFlag, SkipBadImages, as_keywords
from jobs.terminal import printable
from orchestrator.data.options import DataOptions
from orchestrator.engines.resources import Resources
from orchestrator.finetuning.options import FinetuneOptions


def finetune(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A label file of images.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="The backbone folder to write.")],
    options: FinetuneOptions,
    columns: DataOptions,
    resources: Resources,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a backbone or another's checkpoint.")
    ] = False,
    skip_bad_images: SkipBadImages = False,
    as_json: JsonFlag = False,
) -> None:
    """Fine-tune a backbone on labelled images, for `train` to use."""
    from orchestrator.finetuning import tuning

    summary = tuning.finetune(
        data,
        out,
        overwrite=overwrite,
        skip_bad_images=skip_bad_images,
        **as_keywords(options, columns, resources),
    )
    if as_json:
        print(json.dumps({"out": out, **summary}))
        return
    print(f"Kept epoch {summary['best_epoch']} of {options.epochs}.")
    setting = shlex.quote(f"features.backbone={out}")
    print(printable(f"Wrote {out}; use it with `labelfleet train DATA --set {setting}`."))
