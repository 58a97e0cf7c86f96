"""A hundred bytes by which copies of a picture are recognized.

They hold its 90 coarsest cosine waves of brightness, which show as little as nine by ten grey
squares do, the tint of each quarter, its contrast, and whether it is grey or on a plain ground.
"""

import numpy as np
from PIL import Image

LONGEST_SIDE = 128  # to decode: a JPEG's reduced size is rounded up, which shifts a smaller one
FREQUENCIES = 13
# Each wave's frequency down and across, the coarsest first.
DOWN, ACROSS = np.array([(u, n - u) for n in range(1, FREQUENCIES) for u in range(n + 1)]).T
# Finer waves are weaker in photographs, and these weights let all of them use a byte's range.
WEIGHTS = np.hypot(DOWN, ACROSS)
WAVES, TINTS, CONTRAST, GREY, PLAIN = slice(0, 90), slice(90, 98), 98, 99, 100
SIGNATURE_BYTES = 101
CONTRAST_STEPS = 12  # to a doubling

_SIDE = 32
_MARGIN = 0.07  # left out on each side, where frames are, and what crops remove
_PLAIN_PIXELS = 0.25 * _SIDE**2  # of one brightness
_FLATTEST = 2.0  # below this contrast, a picture is mostly rounding errors, and has no signature
_LUMA_AND_CHROMA = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]])
_COSINES = np.cos(np.pi * np.outer(np.arange(FREQUENCIES), np.arange(_SIDE) + 0.5) / _SIDE)
_COSINES /= np.linalg.norm(_COSINES, axis=1, keepdims=True)


def thumbnail(picture: Image.Image) -> Image.Image:
    (left, top), (right, bottom) = np.outer([_MARGIN, 1 - _MARGIN], picture.size).tolist()
    box = (left, top, right, bottom)
    return picture.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, box, reducing_gap=8.0)


def signature(small: Image.Image) -> np.ndarray:
    """(SIGNATURE_BYTES,) int8 of a `thumbnail`; zeros if it is blank."""
    colours = np.asarray(small) @ _LUMA_AND_CHROMA.T
    waves = (_COSINES @ colours[..., 0] @ _COSINES.T)[DOWN, ACROSS] * WEIGHTS
    found, contrast = np.zeros(SIGNATURE_BYTES), np.linalg.norm(waves) / _SIDE
    if contrast >= _FLATTEST:
        chroma = colours[..., 1:]
        found[WAVES] = waves * 127 / np.abs(waves).max()
        found[TINTS] = 2 * chroma.reshape(2, _SIDE // 2, 2, _SIDE // 2, 2).mean((1, 3)).ravel()
        found[CONTRAST] = CONTRAST_STEPS * np.log2(contrast)
        found[GREY] = np.abs(chroma).max() < 1.5
        found[PLAIN] = np.bincount((colours[..., 0].ravel() / 6).astype(int)).max() > _PLAIN_PIXELS
    return found.round().clip(-127, 127).astype(np.int8)
