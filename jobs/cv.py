"""`labelfleet cv`."""

import json
from typing import Annotated

import typer

from jobs.flags import DataArgument, JsonFlag, RecipeFlags, as_keywords
from jobs.terminal import print_metrics
from orchestrator.data.options import DataOptions
from orchestrator.engines.resources import Resources


def cv(
    data: DataArgument,
    recipe: RecipeFlags,
    columns: DataOptions,
    resources: Resources,
    folds: Annotated[int | None, typer.Option(metavar="N", help="How many; default: 5.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Cross-validate a recipe."""
    from orchestrator.cross_validation import cross_validate

    result = cross_validate(
        data, folds=folds, **recipe.keywords(), **as_keywords(columns, resources)
    )
    if as_json:
        print(json.dumps(result))
    else:
        print(f"Over {result['folds']} folds:")
        print_metrics(
            {"mean": {name: result[name] for name in result["std"]}, "std": result["std"]}
        )
