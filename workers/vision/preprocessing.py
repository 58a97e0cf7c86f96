"""Pictures to the pixels that a backbone reads."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

from labelfleet.workers.vision.decoding import decode

Fit = Literal["shrink", "scale", "pad", "stretch"]
# Five halvings leave nothing of a smaller picture.
SMALLEST_SIDE = 32


@dataclass(frozen=True)
class Preprocessing:
    size: int  # of the longest side
    fit: Fit
    multiple: int  # sides are rounded to it: a patch size, or a step that lets shapes share batches
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def pixels(self, data: bytes, max_pixels: int | None = None) -> np.ndarray:
        """(height, width, 3) uint8."""
        # Stretching enlarges the short side most, so it needs more of the original.
        side = self.size * (2 if self.fit == "stretch" else 1)
        return np.asarray(decode(data, side, self.resized, max_pixels))

    def sample_shapes(self) -> list[tuple[int, int]]:
        """Heights and widths that stand for all that `pixels` can give."""
        if self.fit in ("pad", "stretch"):
            return [(self.size, self.size)]
        least, step = self._round(0), self.multiple
        odd = [self._round(least + step * more) for more in (1, 2, 3)]
        return [(odd[0], odd[2]), (odd[1], least), (least, least), (self.size, self.size)]

    def resized(self, image: Image.Image) -> Image.Image:
        image = image.resize(
            self._shape(image), Image.Resampling[self.interpolation.upper()], reducing_gap=3.0
        )
        if self.fit == "pad":
            across, down = self.size - image.width, self.size - image.height
            left, top = across // 2, down // 2
            image = ImageOps.expand(image, (left, top, across - left, down - top))
        return image

    def _shape(self, image: Image.Image) -> tuple[int, int]:
        if self.fit == "stretch":
            return self.size, self.size
        scale = self.size / max(image.size)
        if self.fit != "scale":
            scale = min(scale, 1.0)
        if self.fit == "pad":
            return max(1, round(image.width * scale)), max(1, round(image.height * scale))
        return self._round(image.width * scale), self._round(image.height * scale)

    def _round(self, side: float) -> int:
        steps = min(round(side / self.multiple), self.size // self.multiple)
        return max(steps, -(-SMALLEST_SIDE // self.multiple)) * self.multiple
