"""From the points of a space to recipes, and the space that is swept when none is given."""

from dataclasses import dataclass, replace
from typing import Any

from labelfleet.orchestrator.config.effect import CLUSTER_KEYS, lies_under, unused_keys
from labelfleet.orchestrator.config.loading import flatten, load_recipe, vary
from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.methods.table import method_of
from labelfleet.orchestrator.workflows.sweeps.space import Point, Space
from labelfleet.workers.errors import UserError

WINDOWS = [8, 16, 32, 64]
LOSSES = ["bce", "propensity", "asymmetric"]
HIDDEN = [128, 512]  # swept in place of the window, where there are no maps
# These say what is measured, and on which rows.
EVALUATION_KEYS = ("optimize", "validation", "labels.subset", "labels.count")
KEPT_BY_DEFAULT = ("features", "labels", "validation", "optimize", "seed")


@dataclass(frozen=True)
class BaseRecipe:
    """The recipe and the `--set` keys that each point of a space varies."""

    start: Recipe
    fixed: dict[str, Any]

    @property
    def common(self) -> Recipe:
        """Unchecked, since a fixed key may get its effect from the space."""
        return vary(self.start, self.fixed)

    def recipe(self, point: Point) -> Recipe:
        """The empty point is the `default` recipe, on the others' features, labels and rows."""
        if point:
            return load_recipe(vary(self.start, {}), self._effective(point))
        own = flatten(self.common.model_dump())
        kept = {key: value for key, value in own.items() if _under(key, KEPT_BY_DEFAULT)}
        return vary(load_recipe("default"), kept)

    def changes(self, point: Point) -> Point:
        effective = self._effective(point)
        return {key: value for key, value in point.items() if key in effective}

    def _effective(self, point: Point) -> Point:
        """Without the keys that have no effect, such as a loss with a kernel head."""
        settings = self.fixed | point
        loose = vary(self.start, settings)
        if loose.method == "auto" and any(_under(key, CLUSTER_KEYS) for key in settings):
            loose = vary(loose, {"method": "clusters"})
        unused = tuple(unused_keys(loose))
        return {key: value for key, value in settings.items() if not _under(key, unused)}

    def probe(self, space: Space) -> list[Recipe]:
        """Recipes that stand for all of `space`; a mistake in it is refused here."""
        evaluation: tuple[str, ...] = EVALUATION_KEYS
        if self.common.labels.subset != "all":
            evaluation += ("seed", "labels.min_count")  # they choose the subset
        for key in space.axes:
            if key in self.fixed:
                raise UserError(f"{key} is in the space and is also set; leave out one of them.")
            if _under(key, evaluation):
                raise UserError(
                    f"{key} cannot be swept, since trials would be measured in different ways; "
                    f"fix it with --set {key}=VALUE."
                )
        recipes = list(map(self.recipe, space.probes()))
        used = {key for recipe in recipes for key in recipe.given}
        for key, value in (self.fixed | next(space.probes())).items():
            if key not in used:
                load_recipe(recipes[0], {key: value})  # refuses it, and says what to set with it
        return recipes

    def with_default_space(self, has_images: bool, is_tags: bool) -> tuple["BaseRecipe", Space]:
        """The window against the loss, with the paper's head; on a table, a dense head."""
        if not method_of(self.common).has_clusters:
            raise UserError(
                f"Give --space FILE to sweep method={self.common.method}, with lines such as "
                "`base.kind: [logistic, extra_trees]`."
            )
        base = self
        if self.start.head.kind not in ("dense", "conv"):
            head = {"head.kind": "conv" if has_images else "dense"}
            base = replace(self, fixed=head | self.fixed)
        axes: dict[str, Any] = {"head.hidden": HIDDEN}
        if base.common.reads_maps:
            axes = {"pooling.window": WINDOWS}
        if is_tags:
            axes["head.loss"] = LOSSES
        left_out = (*base.fixed, *unused_keys(base.common))
        if not (axes := {key: v for key, v in axes.items() if not _under(key, left_out)}):
            raise UserError("These settings leave nothing to sweep; give --space FILE.")
        return base, Space(axes)


def _under(key: str, sections: tuple[str, ...]) -> bool:
    return any(lies_under(key, section) for section in sections)
