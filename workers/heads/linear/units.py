"""The work of one task: the weights of its labels and, with routing, of their clusters."""

from dataclasses import replace

import numpy as np

from labelfleet.workers.heads.linear.clustering import equal_clusters, label_profiles
from labelfleet.workers.heads.linear.index import MOST_CLUSTER_LABELS, build_index
from labelfleet.workers.heads.linear.routing import fit_router, narrowed
from labelfleet.workers.heads.linear.training import (
    Svm,
    Task,
    Weights,
    fit_labels,
    strongest,
    within,
)
from labelfleet.workers.units import Job, Model

# A label of fewer distinct rows keeps weights for only a share of their features, since all its
# weights together would be a copy of the rows.
FEWEST_ROWS_A_LABEL, KEPT_SHARE = 5, 0.25


def fit_unit(job: Job, cluster_labels: int) -> list[Model]:
    """The model of each fold and then, if there is a refit, of all rows."""
    shared, info, split = job.shared.scratch, job.shared.model.info, job.data.split
    outputs = job.data.targets.schema.outputs(job.unit.columns)
    stages = [split.trainable & (split.fold != fold) for fold in range(split.fold.max() + 1)]
    stages += [split.trainable] * split.refit
    labels = (shared["positives"][outputs], shared["blanks"][outputs])
    task = Task(shared["x"], shared["squared_lengths"], *labels, stages, split.refit)
    svm = Svm(info["cost"], info["smallest_weight"], info["seed"])
    most = [_most_weights(task, stage, shared["signatures"]) for stage in stages]
    count = -(-len(outputs) // (cluster_labels or MOST_CLUSTER_LABELS))
    if cluster_labels:
        profiles = label_profiles(task.x, task.positives, split, job.unit.seed)
        clusters = equal_clusters(profiles, count, np.random.default_rng(job.unit.seed))
        routers, routed = fit_router(svm, task, clusters)
        tasks = (narrowed(task, *one) for one in zip(clusters, routed, strict=True))
    else:
        clusters, routers = np.array_split(np.arange(len(outputs)), count), [{}] * len(stages)
        parts = (
            replace(task, positives=task.positives[c], blanks=task.blanks[c]) for c in clusters
        )
        tasks = ((part, np.arange(task.x.shape[1])) for part in parts)
    fitted: list[list[tuple[Weights, np.ndarray, np.ndarray]]] = [[] for _ in stages]
    for cluster, (own, features) in zip(clusters, tasks, strict=True):
        for stage, limits, weights in zip(fitted, most, fit_labels(svm, own), strict=True):
            kept = Weights(strongest(weights.values, limits[cluster]), weights.biases)
            stage.append((kept, outputs[cluster], features))
    return [Model(build_index(one) | router) for one, router in zip(fitted, routers, strict=True)]


def _most_weights(task: Task, stage: np.ndarray, signatures: np.ndarray) -> np.ndarray:
    """(labels,) how many weights each may keep. Copies of a row have the same signature."""
    own, width = within(task.positives, stage), task.x.shape[1]
    labels = np.repeat(np.arange(own.shape[0]), np.diff(own.indptr))
    keys = (labels << 32) | signatures[own.indices].view(np.uint32)
    firsts = np.unique(keys, return_index=True)[1]
    labels, rows = labels[firsts], own.indices[firsts]
    entries = np.bincount(labels, task.x.indptr[rows + 1] - task.x.indptr[rows], own.shape[0])
    few = np.bincount(labels, minlength=own.shape[0]) < FEWEST_ROWS_A_LABEL
    return np.where(few, np.ceil(KEPT_SHARE * np.minimum(entries, width)), width)
