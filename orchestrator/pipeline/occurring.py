"""Leaving out the features and labels that never occur, before any method sees them."""

import numpy as np
from scipy import sparse

from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.scoring.cells import MOST_DENSE_TAGS, widened
from labelfleet.workers.features import Features, Matrix
from labelfleet.workers.targets import Schema, Targets

# A table that uses more than this share of its columns is not worth copying.
MOST_USED_SHARE = 0.9


def occurring_labels(recipe: Recipe, targets: Targets, trainable: np.ndarray) -> np.ndarray | None:
    """The tags that a training row has; None to keep every target."""
    if not targets.schema.is_tags:
        return None
    found = np.unique(targets.positives[trainable].indices)
    if len(found) in (0, targets.schema.n_outputs):
        return None
    if recipe.method in ("auto", "clusters"):
        return found
    # Chains and super-classes show their users every target, which is affordable among a few.
    named = isinstance(recipe.chains.order, tuple)
    return found if mostly_absent(len(found), targets.schema) and not named else None


def occurring_features(recipe: Recipe, features: Features) -> np.ndarray | None:
    """The columns of a sparse table that any row uses; None to keep them all."""
    # A user's own base model gets the columns as given, and named features are not in the driver.
    if not features.is_sparse or features.name or recipe.method not in ("auto", "clusters"):
        return None
    used = np.zeros(features.row_shape[0], bool)
    for index in range(len(features.sizes)):
        used[sparse.csr_array(features.shard(index)).indices] = True
    return np.flatnonzero(used) if 0 < used.mean() <= MOST_USED_SHARE else None


def mostly_absent(learned: int, schema: Schema) -> bool:
    """Whether so few of many tags were learned that their scores are kept sparse."""
    return schema.is_tags and schema.n_outputs > max(MOST_DENSE_TAGS, 2 * learned)


def of_all_labels(scores: Matrix, learned: np.ndarray, schema: Schema) -> Matrix:
    """From the scores of the `learned` targets. The others score 0."""
    if len(learned) == len(schema.names):
        return scores
    scores = sparse.csr_array(scores) if mostly_absent(len(learned), schema) else scores
    return widened(scores, learned, schema.n_outputs)
