"""What int8 ranges are measured on, in place of the user's pictures."""

import math

import numpy as np
import torch
from torch import Tensor


def drawn_pictures(count: int = 4, side: int = 64) -> Tensor:
    """Overlapping discs of all sizes, which have the statistics of photographs (dead leaves)."""
    random = np.random.RandomState(0)  # unlike a Generator, its stream never changes
    down, across = np.ogrid[:side, :side]
    pictures = np.zeros((count, side, side, 3), np.float32)
    for picture in pictures:
        for radius in side * np.arange(1, 200) ** -0.7:
            y, x = random.uniform(0, side, 2)
            colour = random.normal(0, 1.2) + random.normal(0, 0.6, 3)
            picture[(down - y) ** 2 + (across - x) ** 2 < radius**2] = colour.clip(-2, 2.4)
    return torch.from_numpy(pictures).permute(0, 3, 1, 2)


def coarse_step(largest: float) -> float:
    """On a coarse scale, so that another machine's rounding arrives at the same value."""
    return 2 ** (round(8 * math.log2(max(largest, 1e-6))) / 8)
