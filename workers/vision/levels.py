"""Deep pixel values to 8-bit RGB, a band of lines at a time, so that temporaries stay small."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

BAND_PIXELS = 2**22
Window = tuple[float, float]


def in_bands(width: int, height: int, band: Callable[[slice], Image.Image]) -> Image.Image:
    """The RGB picture whose lines `band` draws."""
    picture, step = Image.new("RGB", (width, height)), max(1, BAND_PIXELS // width)
    for top in range(0, height, step):
        picture.paste(band(slice(top, min(top + step, height))).convert("RGB"), (0, top))
    return picture


def to_levels(values: np.ndarray, window: Window) -> np.ndarray:
    """uint8, with `window` mapped to 0..255."""
    low, high = window
    values = values.astype(np.float32)
    values -= low
    values *= 255 / (high - low) if high > low else 255
    return np.nan_to_num(values, copy=False).clip(0, 255).round().astype(np.uint8)


def stretched(
    values: np.ndarray,
    window: Window | None = None,
    inverted: bool = False,
    padding: np.ndarray | None = None,
) -> Image.Image:
    """Maps `window` to 0..255. By default it is the image's own range, as 12 bits often fill 16.

    Pixels that `padding` marks are no part of that range, and are black.
    """
    shown = window or _own_range(values, padding)

    def band(lines: slice) -> Image.Image:
        levels = to_levels(values[lines], shown)
        levels = 255 - levels if inverted else levels
        if padding is not None:
            levels[padding[lines]] = 0
        return Image.fromarray(levels)

    return in_bands(values.shape[1], values.shape[0], band)


def _own_range(values: np.ndarray, padding: np.ndarray | None) -> Window:
    used = np.isfinite(values) if padding is None else np.isfinite(values) & ~padding
    if not used.any():
        return 0, 1
    among: dict[str, Any] = {"where": used, "initial": values.flat[used.argmax()]}
    return values.min(**among).astype(np.float32), values.max(**among).astype(np.float32)


def white_level(largest: int) -> int:
    """Of the usual bit depths, the least that holds `largest`. Cameras put 12 bits in 16."""
    return next((2**bits - 1 for bits in (8, 10, 12, 14) if largest < 2**bits), 2**16 - 1)
