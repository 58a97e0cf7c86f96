"""Losses by name. Each maps logits, 0/1 truth and propensities to a loss for every cell.

They are given float32 logits whatever the network's precision, and never take the logarithm of
a probability, so 16-bit training cannot make them overflow.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional


def bce(logits: Tensor, truth: Tensor, propensity: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, truth, reduction="none")


def hamming(logits: Tensor, truth: Tensor, propensity: Tensor) -> Tensor:
    return (truth - logits.sigmoid()).square()


def paper_propensity(logits: Tensor, truth: Tensor, propensity: Tensor) -> Tensor:
    """The paper's equation 4 as written. It is zero at a score of one half, whatever the truth."""
    scores = logits.sigmoid()
    return (2 * scores - 1).abs() * (truth - scores).square() / propensity


def weighted_bce(logits: Tensor, truth: Tensor, propensity: Tensor) -> Tensor:
    """Each positive stands for the 1 / propensity that there would be, were none missed."""
    return functional.binary_cross_entropy_with_logits(
        logits, truth, pos_weight=1 / propensity, reduction="none"
    )


def asymmetric(logits: Tensor, truth: Tensor, propensity: Tensor) -> Tensor:
    """Ridnik et al. (2021), with focusing 0 for positives, 4 for negatives and a margin of 0.05."""
    excess = (logits.sigmoid() - 0.05).clamp(min=0)
    negative = excess.detach().square().square() * torch.log1p(-excess)
    return -(truth * functional.logsigmoid(logits) + (1 - truth) * negative)


LOSSES: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "bce": bce,
    "hamming": hamming,
    "propensity": paper_propensity,
    "weighted_bce": weighted_bce,
    "asymmetric": asymmetric,
}
