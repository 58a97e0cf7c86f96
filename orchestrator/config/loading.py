"""Recipes from names, YAML files and dotted overrides, and back to YAML."""

import difflib
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pydantic
import yaml

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.config.effect import CLUSTER_KEYS, check_keys, lies_under, unused_keys
from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.workers.errors import Option, UserError

BUILT_IN = Path(__file__).with_name("recipes")
DEEPEST, MOST_ALIASED = 20, 10_000


def load_recipe(
    source: storage.Location | Recipe = "default", overrides: Mapping[str, Any] | None = None
) -> Recipe:
    """A built-in recipe or a YAML file, with `overrides` such as {"head.kind": "dense"}."""
    chosen = flatten(overrides or {})
    if isinstance(source, Recipe):
        values, given = flatten(source.model_dump()), set(source.given)
    else:
        values, given = _read(source)
    values, given = values | chosen, given | set(chosen)
    if values.get("method", "auto") == "auto" and any(
        lies_under(key, section) for key in given for section in CLUSTER_KEYS
    ):
        values["method"] = "clusters"  # or a table's default might pick a method that ignores them
    recipe = _build(values, given)
    check_keys(recipe)
    return recipe


def vary(recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    """`recipe` with changes of the program's own, which need not all have an effect."""
    return _build(flatten(recipe.model_dump()) | flatten(overrides), set())


def parse_settings(settings: Iterable[str]) -> dict[str, Any]:
    """The KEY=VALUE pairs of `--set`; a value is YAML."""
    overrides = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals or not value.strip():
            raise UserError(f"--set {setting}: write KEY=VALUE, such as head.kind=dense.")
        overrides[key.strip()] = parse_yaml(value, f"--set {setting}")
    return overrides


def to_yaml(recipe: Recipe, left_out: Iterable[str] = ()) -> str:
    """The keys that have an effect, as a file that `load_recipe` reads."""
    unused = [*unused_keys(recipe), *left_out]
    values = flatten(recipe.model_dump(mode="json"))
    kept = {k: v for k, v in values.items() if not any(lies_under(k, part) for part in unused)}
    return yaml.safe_dump(_nest(kept), sort_keys=False)


def flatten(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    if prefix.count(".") > DEEPEST:
        raise UserError(f"A recipe has no key that begins {prefix[:60]}; see docs/recipes.md.")
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and prefix != "base.params.":  # which may hold mappings
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


class _Loader(yaml.SafeLoader):
    depth = aliased = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        # An alias can stand inside itself, or make a short file into billions of values.
        if self.check_event(yaml.AliasEvent):
            self.aliased += _size(self.anchors.get(self.peek_event().anchor))
        self.depth += 1
        if self.depth > DEEPEST or self.aliased > MOST_ALIASED:
            raise yaml.YAMLError(f"it nests more than {DEEPEST} deep, or its aliases hold too much")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [str(key.value) for key, _ in node.value]
        for key, count in Counter(keys).items():
            if count > 1:  # PyYAML would keep the last and drop the others silently
                raise yaml.YAMLError(f"the key {key} stands twice")
        return super().construct_mapping(node, deep)


def _size(node: yaml.Node | None) -> int:
    """Of an alias's value, in nodes. A collection that has not ended yet would hold itself."""
    if not isinstance(node, yaml.CollectionNode):
        return 1
    if node.end_mark is None:
        return MOST_ALIASED + 1
    is_mapping = isinstance(node, yaml.MappingNode)
    return 1 + sum(_size(item[1] if is_mapping else item) for item in node.value)


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:  # such as the date 2024-13-45
        raise UserError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from error


def _read(source: storage.Location) -> tuple[dict[str, Any], set[str]]:
    """A recipe's values, and the keys that a user's own file changes."""
    built_in = {path.stem: path for path in sorted(BUILT_IN.glob("*.yaml"))}
    location = built_in.get(str(source), source)
    if not storage.is_file(location):
        raise UserError(f"--recipe {source} is neither a file nor one of {', '.join(built_in)}.")
    content = parse_yaml(storage.read_bytes(location), str(source))
    if not isinstance(content, dict):
        raise UserError(f"{source} must hold keys with values, such as `method: ecc`.")
    values = flatten(content)
    if str(source) in built_in:
        return values, set()
    defaults = flatten(Recipe().model_dump(mode="json"))
    return values, {key for key in values if key not in defaults or values[key] != defaults[key]}


def _build(values: dict[str, Any], given: set[str]) -> Recipe:
    known = [*flatten(Recipe().model_dump()), "base.params"]
    for key in values:
        if key not in known and not lies_under(key, "base.params"):
            inside = [name for name in known if lies_under(name, key)]
            near = inside or difflib.get_close_matches(key, known, n=2, cutoff=0.5)
            advice = f"did you mean {' or '.join(near)}?" if near else "see docs/recipes.md."
            raise UserError(f"A recipe has no key {key}; {advice}")
    try:
        return Recipe(**_nest(values), given=frozenset(given))
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(str(part) for part in problem["loc"][:2])
        reason = problem["msg"].removeprefix("Value error, ")
        refused = f" cannot be {values[key]!r}" if key in values else ""
        raise UserError(Option(key), f"{refused}: {reason[0].lower()}{reason[1:]}.") from error


def _nest(values: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        *sections, last = key.split(".", 2)
        place = nested
        for section in sections:
            place = place.setdefault(section, {})
            if not isinstance(place, dict):
                raise UserError(f"{key} cannot be set, since {section} is given as a value.")
        place[last] = value
    return nested
