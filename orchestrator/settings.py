"""The keyword options of the Python API, which are the commands' flags."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from orchestrator import storage
from orchestrator.config.loading import load_recipe
from orchestrator.config.recipe import Recipe
from orchestrator.data.options import DataOptions
from orchestrator.engines.resources import Resources


def split_options(options: Mapping[str, Any]) -> tuple[DataOptions, Resources]:
    places = {field.name for field in fields(Resources)}
    columns = {
        name: ",".join(value) if isinstance(value, list | tuple) else value and str(value)
        for name, value in options.items()
        if name not in places
    }
    return DataOptions(**columns), Resources(**{k: v for k, v in options.items() if k in places})


def chosen_recipe(
    recipe: storage.Location | Recipe,
    overrides: Mapping[str, Any] | None,
    optimize: str | None,
    seed: int | None,
) -> Recipe:
    flags = {key: v for key, v in {"optimize": optimize, "seed": seed}.items() if v is not None}
    return load_recipe(recipe, {**(overrides or {}), **flags})
