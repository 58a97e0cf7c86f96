"""Pictures that are decoded once, then shuffled and varied for every epoch."""

from collections.abc import Sequence

import numpy as np

from workers.vision.preprocessing import Preprocessing

LARGEST_SHIFT = 1 / 12  # of a side
# Each shape in a batch is one pass of the network, so like shapes stay together in short runs.
RUN = 8


def decode_shard(
    preprocessing: Preprocessing, images: Sequence[bytes], *, device: str
) -> np.ndarray:
    """(n,) objects, each (height, width, 3) uint8: the very pixels that features come from."""
    return np.fromiter(map(preprocessing.pixels, images), object, len(images))


def by_shape(pictures: Sequence[np.ndarray] | np.ndarray) -> list[list[int]]:
    places: dict[tuple[int, ...], list[int]] = {}
    for place, picture in enumerate(pictures):
        places.setdefault(picture.shape, []).append(place)
    return list(places.values())


def batches(pictures: np.ndarray, size: int, random: np.random.Generator) -> list[np.ndarray]:
    """The places of all `pictures`, shuffled, in even batches of at most `size`."""
    runs = [
        run
        for alike in by_shape(pictures)
        for run in np.split(random.permutation(alike), range(RUN, len(alike), RUN))
    ]
    order = np.concatenate([runs[turn] for turn in random.permutation(len(runs))])
    return np.array_split(order, -(-len(order) // size))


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
