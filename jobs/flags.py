"""The arguments and flags that several commands share."""

import dataclasses
from typing import Annotated, Any

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
DataArgument = Annotated[str, typer.Argument(metavar="DATA", help="A label file or a table.")]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A folder that `train` wrote.")]


def as_flag(field: dataclasses.Field[Any]) -> Any:
    """The annotation by which typer makes a flag of a field of an option group."""
    settings = dict(field.metadata)
    flag = settings.pop("flag", "--" + field.name.replace("_", "-"))
    return Annotated[settings.pop("type", field.type), typer.Option(flag, **settings)]
