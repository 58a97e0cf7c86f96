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
PENALTY = 0.02  # on the squared distance from UNINFORMED
# The curve may only rise, so that a label's rows rank as their ridge values do.
LOWEST = np.array([-np.inf, -np.inf, 0, 0, 0.01, 0.01])
MOST_STEPS = 50


def frequency_terms(counts: np.ndarray, known_rows: np.ndarray, rows: int) -> np.ndarray:
    """(2, outputs): each output's log odds, and its commonness from 0 to 1."""
    share = (counts + 1) / (known_rows + 2)
    commonness = 1 + np.log(share) / np.log(rows + 2)
    return np.stack([special.logit(share), commonness]).astype(np.float32)


def _signed_log(values: Tensor) -> Tensor:
    """Linear near zero and logarithmic beyond, since most values are tiny."""
    return torch.asinh(values / 0.03)


def probabilities(curve: np.ndarray, terms: Tensor, values: Tensor) -> Tensor:
    """(rows, outputs)"""
    intercept, odds_weight, log_common, log_rare, linear_common, linear_rare = curve.tolist()
    odds, common = terms
    logits = _signed_log(values).mul_(log_common * common + log_rare * (1 - common))
    logits.addcmul_(values, linear_common * common + linear_rare * (1 - common))
    # `sigmoid` rounds the end of an array differently, so a score would depend on its row's place.
    return logits.add_(intercept + odds_weight * odds).neg_().exp_().add_(1).reciprocal_()


def fit_curve(
    values: np.ndarray, truth: np.ndarray, known: np.ndarray, terms: np.ndarray, seed: int
) -> np.ndarray:
    """The six parameters of `probabilities`, from a weighted sample of held-out cells."""
    importance = np.where(truth, 1, values.clip(0, 1) + 0.005) * known
    chance = np.minimum(1, importance * SAMPLE_CELLS / max(importance.sum(), 1))
    rows, outputs = np.nonzero(np.random.default_rng(seed).random(chance.shape) < chance)
    if not len(rows):
        return UNINFORMED
    value, (odds, common) = values[rows, outputs], terms[:, outputs]
    logarithm = _signed_log(torch.from_numpy(value)).numpy()
    inputs = [term * share for term in (logarithm, value) for share in (common, 1 - common)]
    design = np.stack([np.ones_like(value), odds, *inputs]).astype(np.float64)
    weight, label = 1 / chance[rows, outputs].astype(np.float64), truth[rows, outputs]
    return _newton(*map(torch.from_numpy, (design, weight, label.astype(np.float64))))


def _newton(design: Tensor, weight: Tensor, label: Tensor) -> np.ndarray:
    """Weighted logistic regression on (6, cells) terms, penalized towards UNINFORMED."""

    def loss(curve: np.ndarray) -> float:
        logits, offset = torch.from_numpy(curve) @ design, curve - UNINFORMED
        return (
            float(weight @ (functional.softplus(logits) - label * logits))
            + PENALTY * offset @ offset
        )

    curve, lowest = UNINFORMED, loss(UNINFORMED)
    for _ in range(MOST_STEPS):
        proba = (torch.from_numpy(curve) @ design).sigmoid_()
        gradient = (design @ (weight * (proba - label))).numpy() + 2 * PENALTY * (
            curve - UNINFORMED
        )
        hessian = (
            (design * (weight * proba * (1 - proba))) @ design.T
        ).numpy() + 2 * PENALTY * np.eye(6)
        # The minimum of the quadratic model that keeps within the bounds.
        root = np.linalg.cholesky(hessian)
        problem = (root.T, -np.linalg.solve(root, gradient), (LOWEST - curve, np.inf))
        step = optimize.lsq_linear(*problem, method="bvls").x
        if -gradient @ step < 1e-7 * lowest:
            break
        while (lower := loss(curve + step)) > lowest:
            step /= 2
        curve, lowest = curve + step, lower
    return curve
