"""What `method: auto` and `head.kind: auto` try. The best on the tuning rows is kept."""

import math
from typing import Any

import numpy as np

from labelfleet.orchestrator.config.effect import asked_heads
from labelfleet.orchestrator.config.loading import vary
from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.methods.boosting import suits_boosting
from labelfleet.orchestrator.methods.plan import OUT_OF_FOLD_ROWS
from labelfleet.orchestrator.scoring.cells import MOST_DENSE_TAGS
from labelfleet.workers.chains.learners import number_rows
from labelfleet.workers.features import Features
from labelfleet.workers.targets import UNKNOWN, Targets

# Extra trees suit smooth boundaries, random forests sharp ones. For each kind: the most trees,
# and the cost of a tree beside an extra tree's.
FORESTS = {"extra_trees": (130, 1.0), "random_forest": (100, 3.5)}
FEWEST_TREES = 50
FOREST_BINS = 255  # on the values themselves, thresholds would give rows away
BUDGET_SECONDS = 6.0  # of one core, for all fits of one kind; 1 ms a row comes on top
MODE_EFFORT = 3  # the likeliest of many combinations takes more trees to settle than a marginal
MOST_LEAVES = 4e6  # bounds the size of a run
MOST_COMBINATIONS = 1000
ROWS_A_COMBINATION = 4  # with fewer, a powerset has little to learn from
COMPLETE_SHARE = 0.95

# The kernel head's weights are landmarks x labels. Past this many the linear head takes over, and
# sooner on a sparse table, where it loses less.
MOST_KERNEL_WEIGHTS = {"dense": 2**28, "sparse": 2**26}
# From so many features on, a sparse table gets the linear head: usually, and with `head.linear:
# wide`. The kernel head is then tried as well only where it is quick.
WIDE_FROM, FAST_WIDE_FROM, QUICK_KERNEL_ROWS = 8192, 1024, 4096

Changes = dict[str, Any]
LINEAR: Changes = {"method": "clusters", "head.kind": "linear"}
BOOSTING: Changes = {"method": "boosting"}
# From so many rows on, the kernel head must first beat boosted trees in a quick form.
BOOSTING_FIRST_ROWS = 4096
QUICK: Changes = {"head.landmarks": 1024}


def heads(recipe: Recipe, targets: Targets, width: int, is_sparse: bool) -> list[Changes]:
    """The heads to try, the likeliest winner first. No change stands for the recipe's own."""
    head, rows, outputs = recipe.head, len(targets), targets.schema.n_outputs
    if recipe.method not in ("auto", "clusters") or head.kind != "auto":
        return [{}]
    if asked := asked_heads(recipe):
        return [LINEAR if "linear" in asked else {}]
    if (
        min(rows, head.landmarks) * outputs
        > MOST_KERNEL_WEIGHTS["sparse" if is_sparse else "dense"]
    ):
        return [LINEAR]
    if not is_sparse:
        return [{}]
    if width < (FAST_WIDE_FROM if head.linear else WIDE_FROM):
        return [{}, LINEAR]
    quick = rows <= QUICK_KERNEL_ROWS and outputs <= MOST_DENSE_TAGS and not head.linear
    return [LINEAR, {}] if quick else [LINEAR]


def likeliest(recipe: Recipe, targets: Targets, width: int = 0, is_sparse: bool = False) -> Recipe:
    """`recipe` with the first of its `heads`, for estimates that are made before fitting."""
    return vary(recipe, heads(recipe, targets, width, is_sparse)[0])


def candidates(recipe: Recipe, features: Features, targets: Targets) -> list[Changes]:
    """The changes to `recipe` to try: its heads and, on a table, trees if they are affordable."""
    own = heads(recipe, targets, features.row_shape[0], features.is_sparse)
    is_table = not features.parts and len(features.row_shape) == 1
    boosted = [BOOSTING] if is_table and suits_boosting(features, targets) else []
    if recipe.method != "auto" or not is_table or (own == [LINEAR] and not boosted):
        return own
    schema, kernel = targets.schema, [{"method": "clusters"} | changes for changes in own]
    whole_rows = recipe.metric(schema.is_tags) == "exact_match"
    firsts, numbers = number_rows(targets)
    complete, classes = np.count_nonzero(numbers != UNKNOWN), len(firsts)
    repeats = complete >= ROWS_A_COMBINATION * classes
    possible = complete >= COMPLETE_SHARE * len(targets) and classes <= MOST_COMBINATIONS
    joint = {}
    if possible and (repeats or whole_rows):
        joint = _forests("powerset", features, 1, classes, MODE_EFFORT if whole_rows else 1)
    if joint and whole_rows:
        # The likeliest combination is the best guess at a whole row. Where combinations repeat,
        # thresholds on single tags beat it only by luck.
        return [*joint.values(), *([] if repeats and schema.is_tags else kernel)]
    alone = _forests("binary_relevance", features, len(schema.names), schema.widths.mean(), 1)
    # One forest a target suits a few multi-class targets; for tags one forest in all is quicker.
    forests = list((alone | joint if schema.is_tags else joint | alone).values())
    if boosted and "codes" in features.kinds:  # forests make little of thousands of rare values
        forests = []
    if boosted and len(targets) >= BOOSTING_FIRST_ROWS:
        return [BOOSTING, *(one | QUICK for one in kernel if one != LINEAR), *kernel, *forests]
    return [*kernel, *boosted, *forests]


def lost_when_quick(changes: Changes, options: list[Changes], best: Changes) -> bool:
    """Whether a candidate has a quick form among `options`, which is not the `best` so far."""
    return changes | QUICK in options and changes | QUICK not in (changes, best)


def _forests(
    method: str, features: Features, models: int, classes: float, effort: int
) -> dict[str, Changes]:
    """Sizes come from the data's shape, never from a clock, so that a run can be repeated."""
    rows, width = len(features), features.row_shape[0]
    splitting = 1.3e-8 * rows * math.log2(rows + 1) * math.sqrt(width) * (1 + classes / 60)
    splitting *= 2 if features.is_sparse else 1
    fits = 1 + min(5, max(1, 5 * OUT_OF_FOLD_ROWS / rows))
    forests = {}
    for kind, (most, cost) in FORESTS.items():
        seconds = fits * models * (1e-3 + cost * splitting)
        trees = min(most, (BUDGET_SECONDS + rows / 1000) / seconds)
        trees = int(trees * (effort if kind == "extra_trees" else 1))
        if trees >= FEWEST_TREES:
            leaf = math.ceil(trees * models * rows / MOST_LEAVES)
            params = {"base.params.n_estimators": trees, "base.params.min_samples_leaf": leaf}
            forests[kind] = {
                "method": method,
                "base.kind": kind,
                "base.bins": FOREST_BINS,
                **params,
            }
    return forests
