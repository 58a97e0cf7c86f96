"""Label subsets, and ways to split labels into clusters."""

import numpy as np
from scipy import sparse

from labelfleet.orchestrator.config.recipe import Clusters, Labels
from labelfleet.workers.errors import UserError
from labelfleet.workers.targets import Schema, Targets

LABELS_PER_CLUSTER = 128
MOST_CLUSTERS = 50


def choose_labels(counts: np.ndarray, labels: Labels, seed: int) -> np.ndarray:
    """The labels to learn, in their own order."""
    kept = np.flatnonzero(counts >= labels.min_count)
    if not len(kept):
        raise UserError(
            f"No label occurs {labels.min_count} times or more (labels.min_count); "
            f"the commonest occurs {counts.max(initial=0)} times."
        )
    if labels.subset == "commonest":
        kept = kept[np.argsort(-counts[kept], kind="stable")[: labels.count]]
    elif labels.subset == "random":
        kept = np.random.default_rng(seed).permutation(kept)[: labels.count]
    return np.sort(kept)


def cluster_count(schema: Schema, clusters: Clusters) -> int:
    if clusters.strategy == "none":
        return 1
    usual = int(np.clip(round(schema.n_outputs / LABELS_PER_CLUSTER), 2, MOST_CLUSTERS))
    return min(len(schema.names), clusters.count or usual)


def partition(targets: Targets, clusters: Clusters, seed: int) -> list[np.ndarray]:
    """The targets of each cluster. None is empty, so there may be fewer than were asked for."""
    size, count = len(targets.schema.names), cluster_count(targets.schema, clusters)
    random = np.random.default_rng(seed)
    if count == 1:
        parts = [np.arange(size)]
    elif clusters.strategy == "random":
        parts = np.array_split(random.permutation(size), count)
    elif clusters.strategy == "redundant":
        parts = _redundant(size, count, clusters.copies, random)
    elif not targets.schema.is_tags:
        raise UserError(f"clusters.strategy={clusters.strategy} is for tags; choose random.")
    elif clusters.strategy == "occurrences":
        parts = _by_occurrences(targets.counts(), count, seed)
    else:
        parts = _by_cooccurrence(targets.positives, count, random)
    return [np.sort(part) for part in parts if len(part)]


def _redundant(size: int, count: int, copies: int, random: np.random.Generator) -> list[np.ndarray]:
    # A label may draw one cluster twice, so it lies in at most `copies`.
    draws = random.integers(count, size=(size, copies))
    return [np.flatnonzero((draws == cluster).any(1)) for cluster in range(count)]


def _by_occurrences(counts: np.ndarray, count: int, seed: int) -> list[np.ndarray]:
    from sklearn.cluster import MiniBatchKMeans

    count = min(count, len(np.unique(counts)))
    means = MiniBatchKMeans(count, random_state=seed, n_init=3)
    found = means.fit_predict(counts[:, None].astype(float))
    return [np.flatnonzero(found == cluster) for cluster in range(count)]


def _by_cooccurrence(
    positives: sparse.csr_array, count: int, random: np.random.Generator
) -> list[np.ndarray]:
    """Clusters of equal size, by halving along the main direction of the labels' row profiles."""
    profiles = sparse.csr_array(positives.T, dtype=np.float32)
    profiles = sparse.diags_array(np.maximum(profiles.sum(1), 1) ** -0.5) @ profiles

    def divide(labels: np.ndarray, pieces: int) -> list[np.ndarray]:
        if pieces == 1:
            return [labels]
        own, position = profiles[labels], random.normal(size=len(labels))
        for _ in range(30):  # power iteration
            position = own @ (own.T @ (position - position.mean()))
            position /= np.abs(position).max() or 1
        ordered, left = labels[np.argsort(position, kind="stable")], pieces // 2
        cut = len(labels) * left // pieces
        return divide(ordered[:cut], left) + divide(ordered[cut:], pieces - left)

    return divide(np.arange(profiles.shape[0]), count)
