"""Batching and augmentation of decoded pictures."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

LARGEST_SHIFT = 1 / 12  # of a side


def by_shape(pictures: Sequence[np.ndarray] | np.ndarray) -> list[list[int]]:
    places: dict[tuple[int, ...], list[int]] = {}
    for place, picture in enumerate(pictures):
        places.setdefault(picture.shape, []).append(place)
    return list(places.values())


def common_shape(pictures: Sequence[np.ndarray] | np.ndarray) -> tuple[int, int]:
    """The height and width of the picture of middle proportions."""
    shapes = sorted((p.shape[0] / p.shape[1], p.shape[0], p.shape[1]) for p in pictures)
    return shapes[len(shapes) // 2][1:]


def resized(picture: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    if picture.shape[:2] == shape:
        return picture
    return np.asarray(Image.fromarray(picture).resize(shape[::-1], Image.Resampling.BILINEAR))


def augmented(picture: np.ndarray, kind: str, chance: np.ndarray) -> np.ndarray:
    """A variant of the same shape, chosen by three numbers from 0 to 1."""
    if kind == "none":
        return picture
    height, width, _ = picture.shape
    down, across = np.rint((2 * chance[:2] - 1) * LARGEST_SHIFT * (height, width)).astype(int)
    top, left, bottom, right = max(down, 0), max(across, 0), max(-down, 0), max(-across, 0)
    kept = picture[bottom : height - top, right : width - left]
    shifted = np.pad(kept, ((top, bottom), (left, right), (0, 0)), "edge")
    return shifted[:, ::-1] if kind == "flip" and chance[2] < 0.5 else shifted
