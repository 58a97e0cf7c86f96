"""`labelfleet finetune`."""

import json
import shlex
from typing import Annotated

import typer

from labelfleet.jobs.flags import JsonFlag
from labelfleet.jobs.terminal import printable
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.workflows.finetuning.options import FinetuneOptions


def finetune(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A label file of images.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="The backbone folder to write.")],
    *,
    options: FinetuneOptions,
    columns: DataOptions,
    resources: Resources,
    as_json: JsonFlag = False,
) -> None:
    """Fine-tune a backbone on labelled images, for `train` to use."""
    from labelfleet.orchestrator.workflows.finetuning import tuning

    summary = tuning.finetune(data, out, options=options, columns=columns, resources=resources)
    if as_json:
        print(json.dumps({"out": out, **summary}))
        return
    print(f"Kept epoch {summary['best_epoch']} of {options.epochs}.")
    setting = shlex.quote(f"features.backbone={out}")
    print(printable(f"Wrote {out}; use it with `labelfleet train DATA --set {setting}`."))
