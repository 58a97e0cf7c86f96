"""Which keys of a recipe have no effect, so that setting one is an error and not a silent no-op."""

from labelfleet.orchestrator.config import chains
from labelfleet.orchestrator.config.limits import check_ranges
from labelfleet.orchestrator.config.recipe import ImageFeatures, Recipe
from labelfleet.workers.errors import Option, UserError

CLUSTER_KEYS = ("clusters", "head", "merge", "pooling")
IMAGE_KEYS = tuple(f"features.{key}" for key in ImageFeatures.model_fields if key != "text_encoder")
LINEAR_KEYS = ("head.cost", "clusters.routing", "clusters.beam")
_NEURAL_KEYS = ("loss", "hidden", "dropout", "epochs", "patience", "batch_size", "learning_rate")


def lies_under(key: str, section: str) -> bool:
    return key == section or key.startswith(section + ".")


def unused_keys(recipe: Recipe) -> dict[str, tuple[str, str]]:
    """Keys and sections that have no effect, each with the key and values that give it one."""
    unused = chains.unused_keys(recipe)
    if recipe.labels.subset == "all":
        unused["labels.count"] = ("labels.subset", "commonest or random")
    if recipe.method not in ("auto", "clusters"):
        return unused | dict.fromkeys(CLUSTER_KEYS, ("method", "clusters"))
    if recipe.head.kind != "conv":
        unused["pooling"] = ("head.kind", "conv")
    if recipe.head.kind not in ("auto", "linear"):
        unused |= dict.fromkeys(LINEAR_KEYS, ("head.kind", "linear"))
    elif not recipe.clusters.routing:
        unused["clusters.beam"] = ("clusters.routing", "true")
    if recipe.head_kind != "kernel":
        for key in ("landmarks", "gamma", "ridge", "linear", "blend"):
            unused[f"head.{key}"] = ("head.kind", "kernel")
    if recipe.head_kind in ("kernel", "linear") and not recipe.head.blend:
        if recipe.method == "clusters":
            unused["validation.refit"] = ("head.kind", "dense or conv")
        for key in _NEURAL_KEYS:
            unused[f"head.{key}"] = ("head.kind", "dense or conv")
    if recipe.clusters.strategy != "redundant":
        unused["merge"] = unused["clusters.copies"] = ("clusters.strategy", "redundant")
    if recipe.clusters.strategy == "none":
        unused["clusters.count"] = unused["clusters.pack"] = ("clusters.strategy", "random")
    return unused


def asked_heads(recipe: Recipe) -> dict[str, str]:
    """With `head.kind: auto`, the heads that the recipe sets a key of, each with that key."""
    head, clusters = recipe.head, recipe.clusters
    is_set = {
        ("kernel", "head.landmarks"): "head.landmarks" in recipe.given and head.linear != "wide",
        ("kernel", "head.linear"): head.linear is True,
        ("kernel", "head.gamma"): head.gamma,
        ("kernel", "head.ridge"): head.ridge,
        ("linear", "head.cost"): head.cost,
        ("linear", "clusters.beam"): "clusters.beam" in recipe.given,
        ("linear", "clusters.routing"): clusters.routing is True,
    }
    return dict(pair for pair, value in is_set.items() if value and head.kind == "auto")


def check_keys(recipe: Recipe) -> None:
    check_ranges(recipe)
    for section, (needed, values) in unused_keys(recipe).items():
        if key := _given_under(recipe, section):
            remedy = (Option(needed), f"={values} with it.")
            raise UserError(Option(key), " has no effect with this recipe; set ", *remedy)
    if len(asked := asked_heads(recipe)) > 1:
        raise UserError(f"{' and '.join(asked.values())} are for different heads; leave one out.")
    if recipe.reads_maps and len(recipe.features.backbone) > 1:
        raise UserError("head.kind=conv reads one backbone's maps; name one in features.backbone.")


def check_keys_for_data(recipe: Recipe, *, has_images: bool, is_tags: bool) -> None:
    if not has_images:
        if recipe.reads_maps:
            raise UserError(
                "head.kind=conv needs images, and this is a table; set head.kind=dense."
            )
        if key := min(recipe.given.intersection(IMAGE_KEYS), default=None):
            raise UserError(f"{key} has no effect on a table, only on images; leave it out.")
    if not is_tags:
        for section in ("labels", "threshold", "head.loss", "clusters.routing", "clusters.beam"):
            if key := _given_under(recipe, section):
                raise UserError(f"{key} is for tags, and these targets have classes; leave it out.")


def _given_under(recipe: Recipe, section: str) -> str | None:
    return next((key for key in sorted(recipe.given) if lies_under(key, section)), None)
