"""From ridge regression's values to probabilities, by one logistic curve for all labels.

The curve varies smoothly with a label's frequency: ridge shrinks the values of rare labels most,
and they have too few rows for a curve of their own.
"""

import numpy as np
import torch
from scipy import optimize, special
from torch import Tensor
from torch.nn import functional

SAMPLE_CELLS = 100_000
# With no held-out rows to learn from, a value of one half is a probability of one half.
UNINFORMED = np.array([-4.0, 0.0, 0.0, 0.0, 8.0, 8.0])
PULL = 0.02
# A row's own label lowers its held-out value a little. A falling curve could read that back.
LOWEST = np.array([-np.inf, -np.inf, 0, 0, 0.01, 0.01])
MOST_STEPS = 50


def frequency_terms(counts: np.ndarray, known_rows: np.ndarray, rows: int) -> np.ndarray:
    """(2, outputs): each output's log odds, and its commonness from 0 to 1."""
    share = (counts + 1) / (known_rows + 2)
    commonness = 1 + np.log(share) / np.log(rows + 2)
    return np.stack([special.logit(share), commonness]).astype(np.float32)


def _stretched(values: Tensor) -> Tensor:
    """Linear near zero and logarithmic beyond, since most values are tiny."""
    return torch.asinh(values / 0.03)


def probabilities(curve: np.ndarray, terms: Tensor, values: Tensor) -> Tensor:
    """(rows, outputs)"""
    base, lean, steep_common, steep_rare, slope_common, slope_rare = curve.tolist()
    odds, common = terms
    logits = _stretched(values).mul_(steep_common * common + steep_rare * (1 - common))
    logits.addcmul_(values, slope_common * common + slope_rare * (1 - common))
    # `sigmoid` rounds the last cells of an array another way, so a row's place would matter.
    return logits.add_(base + lean * odds).neg_().exp_().add_(1).reciprocal_()


def fit_curve(
    values: np.ndarray, truth: np.ndarray, known: np.ndarray, terms: np.ndarray, seed: int
) -> np.ndarray:
    """The six numbers of `probabilities`, from (rows, outputs) held-out values."""
    interest = np.where(truth, 1, values.clip(0, 1) + 0.005) * known
    chance = np.minimum(1, interest * SAMPLE_CELLS / max(interest.sum(), 1))
    rows, outputs = np.nonzero(np.random.default_rng(seed).random(chance.shape) < chance)
    if not len(rows):
        return UNINFORMED
    value, (odds, common) = values[rows, outputs], terms[:, outputs]
    stretched = _stretched(torch.from_numpy(value)).numpy()
    slopes = [term * share for term in (stretched, value) for share in (common, 1 - common)]
    design = np.stack([np.ones_like(value), odds, *slopes]).astype(np.float64)
    weight, hit = 1 / chance[rows, outputs].astype(np.float64), truth[rows, outputs]
    return _newton(*map(torch.from_numpy, (design, weight, hit.astype(np.float64))))


def _newton(design: Tensor, weight: Tensor, hit: Tensor) -> np.ndarray:
    """Weighted logistic regression on (6, cells) terms, pulled towards UNINFORMED."""

    def loss(curve: np.ndarray) -> float:
        logits, away = torch.from_numpy(curve) @ design, curve - UNINFORMED
        return float(weight @ (functional.softplus(logits) - hit * logits)) + PULL * away @ away

    curve, lowest = UNINFORMED, loss(UNINFORMED)
    for _ in range(MOST_STEPS):
        said = (torch.from_numpy(curve) @ design).sigmoid_()
        slope = (design @ (weight * (said - hit))).numpy() + 2 * PULL * (curve - UNINFORMED)
        bend = ((design * (weight * said * (1 - said))) @ design.T).numpy() + 2 * PULL * np.eye(6)
        # The lowest point of the local parabola that keeps within the bounds.
        root = np.linalg.cholesky(bend)
        problem = (root.T, -np.linalg.solve(root, slope), (LOWEST - curve, np.inf))
        step = optimize.lsq_linear(*problem, method="bvls").x
        if -slope @ step < 1e-7 * lowest:
            break
        while (lower := loss(curve + step)) > lowest:
            step /= 2
        curve, lowest = curve + step, lower
    return curve
