"""The training, validation and test rows that a file itself marks."""

import re
from collections.abc import Sequence

import numpy as np

from labelfleet.orchestrator.data import cells

TRAIN, VALID, TEST = range(3)
NAMES = ("train", "validation", "test")
_WORDS = (
    r"train(ing)?(val)?|tr|learn|restval|unassigned",
    r"val(id(at(e|ion))?)?|dev(el(opment)?)?|eval(uation)?",
    r"(public|private)?test(ing|dev)?|te|holdout|heldout",
)
_MOST_SPELLINGS = 6  # more are ids, such as `train1` and `test7`
_FLAGS = {"train": (TEST, TRAIN), "val": (TRAIN, VALID), "test": (TRAIN, TEST)}  # for 0 and 1


def part_named(text: str) -> int | None:
    """TEST for `test`, `Testing`, `test2017` or `test_set`."""
    word = re.sub(r"[\W_]+|(?<=[a-z])[0-9]+$|set$|data$|images$", "", text.lower())
    return next((part for part, words in enumerate(_WORDS) if re.fullmatch(words, word)), None)


def parts_of_paths(paths: Sequence[str]) -> list[str] | None:
    """`train` for `train/a.jpg` or `train-00000-of-00004.parquet`, if every path has a part."""
    found = []
    for path in paths:
        parts = (part_named(re.split(r"[-_.]", name)[0]) for name in path.split("/"))
        if (part := next((part for part in parts if part is not None), None)) is None:
            return None
        found.append(NAMES[part])
    return found


def read_parts(name: str, coded: cells.Coded, is_named_split: bool) -> np.ndarray | None:
    """(rows,) each row's part, if the column marks them. Other rows are for training."""
    values = [value.lower() for value in coded.values]
    flag = re.fullmatch(
        r"is[\W_]?(train|val|test)(ing|id|idation)?([\W_]?(set|image))?", name.lower()
    )
    parts: list[int | None]
    if flag and is_named_split and set(values) <= {"0", "1", "true", "false", "yes", "no"}:
        parts = [_FLAGS[flag[1]][value in ("1", "true", "yes")] for value in values]
    else:
        parts = [part_named(value) for value in values if value]
        known = set(parts) - {None}
        is_plain = {TRAIN} < known and None not in parts and len(parts) <= _MOST_SPELLINGS
        if not (known if is_named_split else is_plain):
            return None
        parts = list(map(part_named, values))
    return np.array([part or TRAIN for part in parts], np.int8)[coded.codes]


def count(parts: np.ndarray) -> dict[str, int]:
    return dict(zip(NAMES, np.bincount(parts, minlength=len(NAMES)).tolist(), strict=True))


def describe(parts: np.ndarray) -> str:
    return ", ".join(f"{rows:,} {name}" for name, rows in count(parts).items() if rows)
