"""Groups of options that several commands share, declared once as dataclasses."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from orchestrator.data.options import described

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
DataArgument = Annotated[str, typer.Argument(metavar="DATA", help="A label file or a table.")]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A folder that `train` wrote.")]
TopK = Annotated[int | None, typer.Option(metavar="K", help="Give each row its K best tags.")]
SkipBadImages = Annotated[
    bool, typer.Option("--skip-bad-images", help="Go on without images that cannot be read.")
]
Thumbnails = Annotated[
    bool, typer.Option("--thumbnails", help="Put small copies of some images in the report.")
]
LabelNames = Annotated[
    str | None, typer.Option(metavar="FILE", help="Pairs of a label and its readable name.")
]


@dataclasses.dataclass(frozen=True)
class RecipeFlags:
    recipe: str = described("default, best, fast, paper, ecc or a file.", "NAME|FILE", "default")
    set: list[str] | None = described("Override one key of the recipe; repeatable.", "KEY=VALUE")
    optimize: str | None = described("The metric to tune for; samples_f1 for tags.", "METRIC")
    seed: int | None = described("Seeds every random choice; default: 0.", "N")

    def keywords(self) -> dict[str, Any]:
        from orchestrator.config.loading import parse_settings

        overrides = parse_settings(self.set or ())
        return {
            "recipe": self.recipe,
            "overrides": overrides,
            "optimize": self.optimize,
            "seed": self.seed,
        }


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each dataclass parameter of `command` as one option a field."""
    parameters, groups = [], {}
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(parameter.annotation, type) and dataclasses.is_dataclass(
            parameter.annotation
        ):
            groups[name] = parameter.annotation
        else:
            parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
    parameters += [_option(f) for group in groups.values() for f in dataclasses.fields(group)]

    @functools.wraps(command)
    def flat(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{f.name: given.pop(f.name) for f in dataclasses.fields(group)})
        command(**given)

    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat


def _option(field: dataclasses.Field[Any]) -> inspect.Parameter:
    option = typer.Option("--" + field.name.replace("_", "-"), **field.metadata)
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=field.default,
        annotation=Annotated[field.type, option],
    )


def as_keywords(*groups: Any) -> dict[str, Any]:
    """Option groups as the keyword arguments of the Python API."""
    return {name: value for group in groups for name, value in dataclasses.asdict(group).items()}
