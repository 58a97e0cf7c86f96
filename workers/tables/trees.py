"""Gradient boosting for one label, by LightGBM, whose trees are then kept as flat arrays."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

PARAMETERS = {
    "objective": "none",
    "learning_rate": 0.25,
    "num_leaves": 8,
    "min_data_in_leaf": 10,
    "min_data_in_bin": 5,  # so that no threshold sets a few rows apart
    "lambda_l2": 5.0,
    "min_gain_to_split": 4.0,
    "feature_pre_filter": False,
    "force_col_wise": True,
    "deterministic": True,
    "num_threads": 1,  # the clusters already fill the cores
    "verbosity": -1,
}
MOST_ROUNDS, PATIENCE, DEFAULT_ROUNDS = 400, 5, 40
LEAST_GAIN = 3.0  # in log-likelihood of the validation rows; trees that gain less may be chance
LEAST_STEP = 1e-4  # of the loss without trees; a round that gains less is no progress


def binned(features: np.ndarray, beside: Any = None) -> Any:
    """A LightGBM data set of `features` and then of the data set `beside`; None if none varies."""
    import lightgbm

    if not features.size:
        return None
    own = lightgbm.Dataset(features, np.zeros(len(features)), params=PARAMETERS).construct()
    if all(own.feature_num_bin(column) < 2 for column in range(features.shape[1])):
        return None
    # Joining warns that raw values and categorical columns, which are never used, are dropped.
    warnings.filterwarnings("ignore", "Reset+ing categorical|Cannot add feat", module="lightgbm")
    return own if beside is None else own.add_features_from(beside)


@dataclass(frozen=True)
class Trees:
    """Splits are numbered from 0 and leaves ~0, ~1, ..., as in `chains.forest`."""

    roots: np.ndarray
    children: np.ndarray  # (splits, 2)
    columns: np.ndarray
    thresholds: np.ndarray
    leaves: np.ndarray  # what each adds to the logit

    @classmethod
    def parse(cls, text: str) -> "Trees":
        def field(name: str, dtype: type) -> np.ndarray:
            return np.array(" ".join(re.findall(rf"\n{name}=(.*)", text)).split(), dtype)

        sizes = field("num_leaves", int)
        first_split, first_leaf = np.cumsum(sizes - 1) - (sizes - 1), np.cumsum(sizes) - sizes
        tree = np.repeat(np.arange(len(sizes)), sizes - 1)[:, None]
        own = np.c_[field("left_child", int), field("right_child", int)]
        children = np.where(own >= 0, own + first_split[tree], own - first_leaf[tree])
        columns, thresholds = field("split_feature", int), field("threshold", float)
        return cls(
            first_split[sizes > 1], children, columns, thresholds, field("leaf_value", float)
        )

    @classmethod
    def joined(cls, parts: Sequence["Trees"]) -> "Trees":
        splits, leaves = np.cumsum([(0, 0), *((len(p.columns), len(p.leaves)) for p in parts)], 0).T
        shifts = list(zip(parts, splits, leaves, strict=False))
        children = [p.children + np.where(p.children >= 0, s, -n) for p, s, n in shifts]
        return cls(
            np.concatenate([p.roots + s for p, s, _ in shifts]).astype(np.int32),
            np.concatenate(children).astype(np.int32),
            np.concatenate([p.columns for p in parts]).astype(np.int32),
            np.concatenate([p.thresholds for p in parts]),
            np.concatenate([p.leaves for p in parts]).astype(np.float32),
        )


class Booster:
    """Learns from the rows of the mask `learned`, and keeps the logits of all rows."""

    def __init__(self, dataset: Any, labels: np.ndarray, learned: np.ndarray, bias: float) -> None:
        import lightgbm

        self.labels, self.weights, self.bias = labels, learned.astype(np.float32), bias
        self.logits = np.full(len(labels), bias, np.float32)  # before the latest tree
        self.booster: Any = dataset and lightgbm.Booster(PARAMETERS, dataset)
        self.finished = dataset is None

    def step(self) -> None:
        if not self.finished:
            self.finished = self.booster.update(fobj=self._derivatives)

    def trees(self, rounds: int) -> Trees:
        while not self.finished and self.booster.current_iteration() < rounds:
            self.step()
        return Trees.parse(self.booster.model_to_string(rounds) if self.booster else "")

    def _derivatives(self, sums: np.ndarray, dataset: Any) -> tuple[np.ndarray, np.ndarray]:
        self.logits = np.add(sums, self.bias, dtype=np.float32)
        proba = 0.5 + 0.5 * np.tanh(self.logits / 2)
        return (proba - self.labels) * self.weights, proba * (1 - proba) * self.weights


def best_rounds(
    folds: Sequence[Booster], valid: Sequence[np.ndarray], kept: Sequence[np.ndarray]
) -> tuple[int, list[np.ndarray]]:
    """Boost the folds side by side while their loss on the `valid` rows falls.

    Gives the best number of rounds, and each fold's logits of its `kept` rows at that point.
    """
    losses, logits, best = list[float](), [], 0
    while len(losses) <= min(best + PATIENCE, MOST_ROUNDS):
        for fold in folds:
            fold.step()
        signed = [f.logits[w] * (2 * f.labels[w] - 1) for f, w in zip(folds, valid, strict=True)]
        losses.append(-float(special.log_expit(np.concatenate(signed)).sum()))
        logits.append([fold.logits[rows] for fold, rows in zip(folds, kept, strict=True)])
        if losses[-1] < losses[best] - LEAST_STEP * losses[0]:
            best = len(losses) - 1
    if losses[0] - losses[best] < min(LEAST_GAIN, losses[0] / 5):
        best = 0
    return best, logits[best]
