"""Long-tailed multi-label pictures, drawn from the handwritten digits that scikit-learn bundles."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

CELL = 40
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
COLOURS = {
    "white": (255, 255, 255),
    "red": (255, 60, 60),
    "green": (60, 255, 60),
    "blue": (80, 120, 255),
    "yellow": (255, 255, 60),
    "purple": (210, 60, 255),
}


def draw_pictures(label_file: Path, count: int, test: bool) -> list[list[str]]:
    """Write pictures of one to three digits, tagged with the digits and their colours.

    Test pictures use other handwriting samples than training pictures.
    """
    digits = load_digits()
    samples = np.flatnonzero((np.arange(len(digits.target)) % 4 == 0) == test)
    random = np.random.default_rng(int(test))
    folder = label_file.with_suffix("")
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for number in range(count):
        picture, tags = Image.new("RGB", (2 * CELL, 2 * CELL)), set()
        for cell in random.permutation(4)[: random.integers(1, 4)]:
            digit, colour = _long_tailed(DIGITS, random), _long_tailed(tuple(COLOURS), random)
            sample = random.choice(samples[digits.target[samples] == DIGITS.index(digit)])
            ink = Image.fromarray((digits.images[sample] * 255 / 16).astype(np.uint8))
            ink = ink.resize((CELL - 8, CELL - 8), Image.Resampling.BICUBIC)
            picture.paste(COLOURS[colour], (cell % 2 * CELL + 4, cell // 2 * CELL + 4), ink)
            tags |= {digit, colour}
        picture.save(folder / f"{number}.png")
        rows.append(sorted(tags))
    with label_file.open("w", newline="") as file:
        lines = ((f"{folder.name}/{n}.png", ";".join(tags)) for n, tags in enumerate(rows))
        csv.writer(file).writerows([("image", "labels"), *lines])
    return rows


def _long_tailed(names: tuple[str, ...], random: np.random.Generator) -> str:
    weights = 1 / np.arange(1, len(names) + 1)
    return names[random.choice(len(names), p=weights / weights.sum())]
