"""What a column's values say about it: the evidence from which its use is inferred."""

import re

import numpy as np
import pyarrow.compute as pc

from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.data.columns import label_cells, names
from labelfleet.orchestrator.data.columns.names import is_named
from labelfleet.orchestrator.data.sheet import Sheet

_MEANINGS = {
    **dict.fromkeys(["1", "+1", "true", "yes", "x"], "present"),
    **dict.fromkeys(["0", "false", "no"], "absent"),
    **dict.fromkeys(["?", "na", "n/a", "nan", "null", "#n/a"], "unknown"),
    "": "blank",
    "-1": "minus_one",
}
NUMBER = r"^[-+]?[0-9]*[.,]?[0-9]+(e[-+]?[0-9]+)?$"
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"  # scripts


def meaning(value: str) -> str | None:
    """What a cell of a 0/1 column says; None if it has no place in one."""
    if re.fullmatch(r"-?[01](\.0*)?[eE][+-]?0+", value):  # as numpy.savetxt writes
        value = str(int(float(value)))
    return _MEANINGS.get(value.lower())


def strays(coded: cells.Coded) -> list[str]:
    return [value for value in coded.values if meaning(value) is None]


def has_slips(coded: cells.Coded) -> bool:
    """Whether a column of 0s and 1s has a few other cells, too rare to be taken for a class."""
    odd = strays(coded)
    if not odd:
        return False
    counts = dict(zip(coded.values, coded.counts(), strict=True))
    wrong = sum(counts[value] for value in odd)
    bits = sum(n for value, n in counts.items() if meaning(value) in ("present", "absent"))
    are_words = all(cells.natural_order(value)[0] for value in odd)
    if are_words and "0" not in counts and "1" not in counts:
        return False
    return bool(wrong <= max(2, bits // 50) and wrong * (4 if are_words else 9) <= bits)


def is_flag_column(column: cells.Column) -> bool:
    """Whether it holds 0/1 values, bar the odd slip, which reading the targets then refuses."""
    if not cells.is_scalar(column) or len(column[:200].unique()) > 8:
        return False
    coded = cells.Coded.of_categories(column)
    return not strays(coded) or has_slips(coded)


def is_measurement(coded: cells.Coded) -> bool:
    """Many different fractions, which are hardly classes."""
    fractions = sum(bool(re.fullmatch(r"-?[0-9]*\.[0-9]+", value)) for value in coded.values)
    return fractions > min(100, max(10, len(coded.codes) // 4))


def share(sheet: Sheet, name: str, pattern: str) -> float:
    """Of the first filled cells, those that contain the regular expression."""
    sample = sheet.sample(name)
    return float(cells.matches(sample, pattern).sum() / max(1, cells.matches(sample, ".").sum()))


def has_values(sheet: Sheet, name: str) -> bool:
    column = sheet.held(name)
    if cells.is_list(column):
        return len(pc.list_flatten(column)) > 0
    return not cells.is_scalar(column) or bool(cells.matches(sheet.sample(name), ".").any())


def is_in_words(sheet: Sheet, name: str) -> bool:
    return share(sheet, name, "[a-z]{2}") > 0.5


def is_mostly_bits(sheet: Sheet, name: str) -> bool:
    return share(sheet, name, r"^[01](\.0)?$") > 0.5


def holds_image_files(sheet: Sheet, name: str) -> bool:
    column = sheet.columns.get(name)
    if column is None or not cells.is_text(column) or not len(column):
        return False
    return bool(cells.matches(sheet.sample(name), names.IMAGE_FILE).mean() >= 0.5)


def is_prose(sheet: Sheet, name: str, spaces: int = 3) -> bool:
    """Whether it holds text that people wrote: by its name, its words, or its script."""
    if name not in sheet.columns or not cells.is_text(sheet.columns[name]):
        return False
    sample = sheet.sample(name)
    if len(sample.unique()) < min(20, len(sample) / 2) or share(sheet, name, r"\pL") < 0.5:
        return False
    written = rf"(\s+\S+){{{spaces}}}|{UNSPACED}{{4}}"
    return is_named(names.TEXT, name) or share(sheet, name, written) > 0.5


def holds_lists(sheet: Sheet, name: str) -> bool:
    column = sheet.columns.get(name)
    if column is None or name in sheet.classes:
        return False
    if cells.is_list(column):
        items = pc.list_flatten(column[:1000])
        is_vector = cells.is_scalar(items) and is_measurement(cells.Coded.of(items))
        return cells.is_scalar(items) and not is_vector and has_values(sheet, name)
    if share(sheet, name, r'^\{"(choices|taxonomy)"'):
        return True
    has_marks = (
        share(sheet, name, r"\S\s*[;|]\s*\S") >= 0.1
        and share(sheet, name, r"(\s+[^\s;|]+){6}") < 0.3
    )
    return has_marks or share(sheet, name, label_cells.BRACKETED) >= 0.1


def holds_classes(sheet: Sheet, name: str) -> bool:
    """Not measurements, nor text that is each row's own."""
    if not cells.is_scalar(column := sheet.held(name)):
        return False
    coded = cells.Coded.of_categories(column)
    return not is_measurement(coded) and len(coded.values) <= max(20, 0.9 * len(column))


def may_be_target(sheet: Sheet, name: str) -> bool:
    """A `y_min`, a `y_speed` beside an `x_speed`, or the corners `y1` and `y2` are no targets."""
    if share(sheet, name, NUMBER) < 0.9:
        return True
    own = names.words(name)
    has_twin = own.startswith("y") and sheet.find(f"x{own[1:]}") is not None
    coded = cells.Coded.of_categories(sheet.sample(name))
    if is_named(r"y ?[0-9]+", name):
        counts = [sum(is_named(rf"{axis} ?[0-9]+", n) for n in sheet.names) for axis in "xy"]
        return not (has_twin and counts[0] == counts[1] and len(coded.values) > 10)
    return not (has_twin or is_named(names.GEOMETRY, name) or is_measurement(coded))


def varies_within(sheet: Sheet, name: str, key: str) -> bool:
    """Whether rows with one value of `key` differ in the column."""
    owners, codes = sheet.distinct(key)[1], sheet.distinct(name)[1]
    return bool((codes[cells.first_rows(owners)][owners] != codes).any())


def without_codes(sheet: Sheet, columns: list[str]) -> list[str]:
    """Without a `class_id` that only numbers the values of a `class_name`."""
    named = [n for n in columns if is_named(names.ONE_LABEL, n) and len(sheet.sample(n))]
    numbers = [name for name in named if share(sheet, name, NUMBER) == 1]
    codes = {name: cells.encode(sheet.sample(name))[1].tobytes() for name in named}
    spelled = {codes[name] for name in named if name not in numbers}
    return [name for name in columns if name not in numbers or codes[name] not in spelled]


def slots(sheet: Sheet, columns: list[str]) -> list[str]:
    """Columns such as `label1` and `label2`, if they draw distinct words from one stock."""
    found = [name for name in columns if is_named(names.SLOT, name) and len(sheet.sample(name))]
    if len(found) < 2:
        return []
    table = np.array([sheet.sample(name).to_pylist() for name in found], object)
    shared = set(table[0]) & set(table[1:].ravel()) - {""}
    rows = ([label for label in row if label] for row in table.T)
    are_distinct = all(len(set(row)) == len(row) for row in rows)
    return found if are_distinct and any(cells.natural_order(word)[0] for word in shared) else []


def names_entities(sheet: Sheet, name: str) -> bool:
    """A `customer` with a few values is a kind of customer, and with many, one of them."""
    if not cells.is_scalar(column := sheet.held(name)) or is_prose(sheet, name):
        return False
    return len(column.unique()) >= 10 and not is_measurement(cells.Coded.of(sheet.sample(name)))
