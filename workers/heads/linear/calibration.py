"""From margins to probabilities, by one logistic curve for all labels.

The curve varies smoothly with a label's frequency, since rare labels have too few rows for a curve
of their own.
"""

import numpy as np

# Most margins crowd around -1, so the curve also reads them stretched on this scale.
CROWDED = 0.15
# An intercept, the weight of a label's log odds, and four slopes: of the stretched and the plain
# margin, for common and for rare labels. Without held-out rows, a margin of 0 gives one half.
UNINFORMED = np.array([0.0, 0, 0, 0, 4, 4])
LOWEST = np.array([-np.inf, -np.inf, 0, 0, 0.05, 0.05])  # so that scores rise with margins
PULL = 0.05
SAMPLE_CELLS = 40_000
MOST_STEPS = 50


def frequency_terms(counts: np.ndarray, known_rows: np.ndarray, rows: int) -> np.ndarray:
    """(2, outputs): each output's log odds, and its commonness from 0 to 1."""
    share = (counts + 1) / (known_rows + 2)
    terms = [np.log(share / (1 - share)), 1 + np.log(share) / np.log(rows + 2)]
    return np.stack(terms).astype(np.float32)


def probabilities(curve: np.ndarray, terms: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """Float32. `terms` holds the two `frequency_terms`, each of a shape that suits `margins`."""
    base, lean, steep_common, steep_rare, slope_common, slope_rare = curve.tolist()
    odds, common = terms
    # `_stretched` may get a weight of 0, which must not meet an infinity.
    logits = _stretched(margins.clip(-100)) * (steep_rare + (steep_common - steep_rare) * common)
    logits += margins * (slope_rare + (slope_common - slope_rare) * common)
    return _sigmoid(logits + (base + lean * odds))


def _stretched(margins: np.ndarray) -> np.ndarray:
    return np.arcsinh((margins + 1) / CROWDED)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-logits))


def fit_curve(margins: np.ndarray, truth: np.ndarray, terms: np.ndarray, seed: int) -> np.ndarray:
    """From (cells,) held-out margins, whether each cell is true, and (2, cells) terms."""
    interest = np.where(truth, 1, (margins + 0.9).clip(0.02, 1))
    chance = np.minimum(1, interest * SAMPLE_CELLS / max(interest.sum(), 1))
    cells = np.flatnonzero(np.random.default_rng(seed).random(len(chance)) < chance)
    (odds, common), plain = terms[:, cells], margins[cells].astype(np.float64)
    slopes = [one * share for one in (_stretched(plain), plain) for share in (common, 1 - common)]
    return _newton(np.stack([np.ones(len(cells)), odds, *slopes]), 1 / chance[cells], truth[cells])


def _newton(design: np.ndarray, weight: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Weighted logistic regression, pulled towards UNINFORMED and held above LOWEST."""

    def loss(curve: np.ndarray) -> float:
        logits, away = curve @ design, curve - UNINFORMED
        losses = np.log1p(np.exp(-np.abs(logits))) + np.maximum(logits, 0) - truth * logits
        return float(weight @ losses + PULL * away @ away)

    curve, lowest = UNINFORMED, loss(UNINFORMED)
    for _ in range(MOST_STEPS):
        proba = _sigmoid(curve @ design)
        gradient = design @ (weight * (proba - truth)) + 2 * PULL * (curve - UNINFORMED)
        hessian = (design * (weight * proba * (1 - proba))) @ design.T + 2 * PULL * np.eye(6)
        free, step = (curve > LOWEST) | (gradient < 0), np.zeros(6)
        step[free] = -np.linalg.solve(hessian[free][:, free], gradient[free])
        if -gradient @ step <= 1e-5 * lowest:
            break
        while (lower := loss(moved := np.maximum(curve + step, LOWEST))) > lowest:
            step /= 2
        curve, lowest = moved, lower
    return curve
