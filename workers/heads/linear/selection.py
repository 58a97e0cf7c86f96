"""The SVM's cost and pruning, chosen on a sample of the labels."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from labelfleet.workers.heads.linear.sampling import average_precision, sample_labels
from labelfleet.workers.heads.linear.training import Svm, Task, Weights, fit_labels, with_entries
from labelfleet.workers.threads import granted_threads
from labelfleet.workers.units import Split

LOW_COST, USUAL_COST, HIGH_COST = 0.25, 1.0, 4.0
# In average precision: the least that another cost must gain, and the most that pruning may lose.
LEAST_GAIN, MOST_LOSS = 0.005, 0.001
PRUNING_STEPS = (1.5, 2.25, 3.5)
# Short rows have few large weights. Longer ones spread the same length over smaller weights.
SMALLEST_WEIGHT, SHORT_ROW = 0.1, 20
SAMPLE_ENTRIES, HELD_OUT_SHARE, FEWEST_POSITIVES = 2_000_000, 0.3, 100


def choose_settings(
    shared: dict[str, Any], split: Split, fixed_cost: float | None, seed: int
) -> tuple[float, float]:
    """The cost and the smallest weight to keep. `shared` is the scratch of the preparation."""
    x, random = shared["x"], np.random.default_rng(seed)
    entries = max(1, x.nnz / x.shape[0])

    def smallest(cost: float) -> float:
        return float(SMALLEST_WEIGHT * (cost * min(1, SHORT_ROW / entries)) ** 0.5)

    usable = split.trainable & ~split.reported
    labels = sample_labels(shared["positives"] @ usable.astype(np.int32), random)
    positives, cost = shared["positives"][labels], fixed_cost or USUAL_COST
    # In a large table, a row that has one of the labels is far likelier to be drawn.
    turns = random.random(len(usable)) / (1 + 20 * (positives.sum(axis=0) > 0))
    rows = np.flatnonzero(usable)
    rows = np.sort(rows[np.argsort(turns[rows])[: int(SAMPLE_ENTRIES / entries)]])
    groups = np.unique(split.group[rows], return_inverse=True)[1]
    out = random.random(len(usable))[groups] < HELD_OUT_SHARE
    cells = (positives[:, rows], shared["blanks"][labels][:, rows])
    task, held = Task(x[rows], shared["squared_lengths"][rows], *cells, [~out]), x[rows[out]]
    known = ~task.blanks[:, out].toarray()
    truth = task.positives[:, out].toarray()[known]
    if truth.sum() < FEWEST_POSITIVES:
        return cost, smallest(cost)

    def precision(weights: Weights, least: float = 0) -> float:
        values = with_entries(weights.values, np.abs(weights.values.data) > least)
        margins = (held @ values.T).toarray().T + weights.biases[:, None]
        return average_precision(truth, margins[known])

    def fitted(cost: float) -> tuple[float, float, Weights]:
        [weights] = fit_labels(Svm(cost, smallest(cost), seed), task)
        return precision(weights), cost, weights

    with ThreadPoolExecutor(granted_threads()) as pool:
        best, *rivals = pool.map(fitted, [cost] if fixed_cost else [cost, LOW_COST])
    # Only a clear loss from the low cost speaks for the high one.
    if rivals and rivals[0][0] - best[0] <= -4 * LEAST_GAIN:
        rivals = [fitted(HIGH_COST)]
    if rivals and rivals[0][0] - best[0] > LEAST_GAIN:
        best = rivals[0]
    reached, cost, weights = best
    least = smallest(cost)
    for step in PRUNING_STEPS:
        if precision(weights, step * smallest(cost)) < reached - MOST_LOSS:
            break
        least = step * smallest(cost)
    return cost, least
