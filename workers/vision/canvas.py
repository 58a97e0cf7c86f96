"""VGG's last maps of a picture on a blank square, without computing the blank part again.

A 3x3 convolution spreads a picture's influence by one position. Beyond that reach, every map equals
the blank square's, which is computed once.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from labelfleet.workers.vision.vgg import Stage, through

# If the picture covers more of the square, its reach covers nearly all.
LARGEST_SHARE = 0.8


class Canvas:
    def __init__(self, stages: Sequence[Stage], reaches: Sequence[int], blank: Tensor) -> None:
        """`reaches` counts each stage's convolutions. `blank` is the empty input, (1, 3, h, w)."""
        self.stages, self.reaches, self.blank = stages, reaches, blank

    @cached_property
    def blanks(self) -> list[Tensor]:
        """The blank square's maps before each stage, and after the last."""
        maps = [self.blank.contiguous(memory_format=torch.channels_last)]
        for stage in self.stages:
            maps.append(stage(maps[-1])[1])
        return maps

    def maps(self, images: Tensor) -> Tensor:
        differs = (images != self.blank).any(1).any(0)
        down, across = (differs.any(axis).nonzero().flatten().tolist() or [0] for axis in (1, 0))
        start, stop = np.array([down[0], across[0]]), np.array([down[-1], across[-1]]) + 1
        if np.prod(stop - start) > LARGEST_SHARE * differs.numel():
            return through(self.stages, images)[1]
        patch = _cut(images, start, stop)
        for stage, reach, blank in zip(self.stages, self.reaches, self.blanks, strict=False):
            # What the patch changes, and around it what those positions read.
            changed = _grown(start, stop, reach, blank)
            read = _grown(*changed, reach, blank)
            halved = stage(_pasted(_cut(blank, *read), patch, start - read[0]))[1]
            start, stop = changed[0] // 2, changed[1] // 2
            patch = _cut(halved, start - read[0] // 2, stop - read[0] // 2)
        return _pasted(self.blanks[-1], patch, start)


def _grown(
    start: np.ndarray, stop: np.ndarray, reach: int, maps: Tensor
) -> tuple[np.ndarray, np.ndarray]:
    """A larger box within `maps`, with even corners so that it splits no pooling window."""
    low, high = (start - reach) // 2 * 2, -(-(stop + reach) // 2) * 2
    return np.maximum(low, 0), np.minimum(high, maps.shape[2:])


def _cut(maps: Tensor, start: np.ndarray, stop: np.ndarray) -> Tensor:
    return maps[:, :, start[0] : stop[0], start[1] : stop[1]]


def _pasted(background: Tensor, patch: Tensor, start: np.ndarray) -> Tensor:
    maps = background.expand(len(patch), -1, -1, -1).clone(memory_format=torch.channels_last)
    _cut(maps, start, start + patch.shape[2:]).copy_(patch)
    return maps
