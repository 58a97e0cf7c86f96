"""`labelfleet cv`."""

import json
from typing import Annotated

import typer

from labelfleet.jobs.flags import DataArgument, JsonFlag
from labelfleet.jobs.terminal import print_metrics
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.workflows.options import RecipeOptions


def cv(
    data: DataArgument,
    *,
    recipe: RecipeOptions,
    columns: DataOptions,
    resources: Resources,
    folds: Annotated[int | None, typer.Option(metavar="N", help="How many; default: 5.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Cross-validate a recipe."""
    from labelfleet.orchestrator.workflows.cross_validation import cross_validate

    result = cross_validate(data, folds=folds, recipe=recipe, columns=columns, resources=resources)
    if as_json:
        print(json.dumps(result))
    else:
        print(f"Over {result['folds']} folds:")
        means = {name: result[name] for name in result["std"]}
        print_metrics({"mean": means, "std": result["std"]}, result["intervals"])
