"""One column a target: 0/1 columns are tags, and any others make the data multi-dimensional."""

import logging
import re
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from labelfleet.orchestrator.data import cells, limits
from labelfleet.orchestrator.data.sheet import Sheet
from labelfleet.workers.errors import UserError
from labelfleet.workers.targets import Schema, Targets

logger = logging.getLogger(__name__)

_MEANINGS = {
    **dict.fromkeys(["1", "+1", "true", "yes", "x"], "present"),
    **dict.fromkeys(["0", "false", "no"], "absent"),
    **dict.fromkeys(["?", "na", "n/a", "nan", "null", "#n/a"], "unknown"),
    "": "blank",
    "-1": "minus_one",
}
_SPREADSHEET_ERROR = re.compile(r"#(REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!)")


@dataclass
class Reading:
    """What cells mean. Fields that are None get settled from the file, and a run keeps them."""

    tags: bool | None = None
    blank: str | None = None
    minus_one: str | None = None


def meaning(value: str) -> str | None:
    """What a cell of a 0/1 column says; None if it has no place in one."""
    if re.fullmatch(r"-?[01](\.0*)?[eE][+-]?0+", value):  # as numpy.savetxt writes
        value = str(int(float(value)))
    return _MEANINGS.get(value.lower())


def is_flag_column(column: cells.Column) -> bool:
    """Whether it holds 0/1 values, bar the odd stray cell, which `read_targets` then refuses."""
    if not cells.is_scalar(column) or len(column[:200].unique()) > 8:
        return False
    coded = cells.Coded.of_categories(column)
    return not _strays(coded) or _has_typo(coded)


def _strays(coded: cells.Coded) -> list[str]:
    return [value for value in coded.values if meaning(value) is None]


def _has_typo(coded: cells.Coded) -> bool:
    """Whether a column of 0s and 1s has a rare cell that is not a number."""
    counts = dict(zip(coded.values, coded.counts(), strict=True))
    strays = _strays(coded)
    if not strays or any(cells.natural_order(value)[0] == 0 for value in strays):
        return False
    bits = counts.get("0", 0) + counts.get("1", 0)
    return bool(bits >= 4 and sum(counts[value] for value in strays) <= max(1, bits // 100))


def read_targets(
    sheet: Sheet, names: list[str], reading: Reading, has_features: bool, as_classes: list[str]
) -> tuple[Targets, list[str]]:
    """The targets, and a note on each rule that was applied. Completes `reading`."""
    if reading.tags is not False and all(name in sheet.matrix_names for name in names):
        assert sheet.matrix is not None
        matrix = sheet.matrix[:, [sheet.matrix_names[name] for name in names]]
        if np.all((matrix.data == 1) | np.isnan(matrix.data)):
            reading.tags, unknown = True, matrix.copy()
            unknown.data = np.isnan(matrix.data)
            return Targets.from_tags(names, matrix == 1, unknown), []

    # Columns are coded again for each pass, so that only one is ever dense.
    totals = dict.fromkeys([*_MEANINGS.values(), None], 0)
    for name in names:
        coded = sheet.coded(name)
        _check_cells(name, coded, sheet.classes.get(name), reading.tags, name in as_classes)
        for value, count in zip(coded.values, coded.counts(), strict=True):
            totals[meaning(value)] += int(count)
    declared = {meaning(value) for name in names for value in sheet.classes.get(name, ())}
    has_zeros = totals["absent"] > 0 or "absent" in declared

    if totals["minus_one"] and reading.minus_one is None:
        is_scale = has_features and not totals["blank"] and not reading.tags
        reading.minus_one = "absent" if not has_zeros else "class" if is_scale else "unknown"
    if reading.tags is None:
        is_class = totals["minus_one"] and reading.minus_one == "class"
        forced = any(name in as_classes for name in names)
        reading.tags = not (totals[None] or None in declared or is_class or forced)
    if not reading.tags:
        notes = [f"{totals['blank']:,} blank cells are unknown"] if totals["blank"] else []
        if totals["minus_one"] and not totals[None]:
            notes.append("-1 is a class (--minus-one)")
        return _read_classes(sheet, names), notes

    if totals["blank"] and reading.blank is None:
        only_ticks = not (has_zeros or totals["minus_one"] or "ARFF" in sheet.format)
        reading.blank = "absent" if only_ticks else "unknown"
    notes = []
    if totals["blank"]:
        notes.append(f"{totals['blank']:,} blank cells are {reading.blank} (--blank)")
    if totals["minus_one"]:
        notes.append(f"{totals['minus_one']:,} cells of -1 are {reading.minus_one} (--minus-one)")
    if totals["unknown"]:
        notes.append(f"{totals['unknown']:,} cells such as NA or ? are unknown")
    return _read_tags(sheet, names, reading), notes


def _check_cells(
    name: str, coded: cells.Coded, declared: list[str] | None, tags: bool | None, forced: bool
) -> None:
    def refuse(value: str, problem: str) -> UserError:
        row = coded.first_row(value)
        return UserError(f"data row {row} has {value[:60]!r} in column {name!r}, {problem}")

    if declared is not None:
        if undeclared := sorted(set(coded.values).difference(declared, [""])):
            raise refuse(undeclared[0], "which its @attribute line does not declare.")
    elif not forced:
        fix = f"Correct it, or pass --categorical {name!r} if these are its classes."
        if tags is None and _has_typo(coded):
            raise refuse(_strays(coded)[0], f"where the other rows have 0 or 1. {fix}")
        if error := next(filter(_SPREADSHEET_ERROR.fullmatch, coded.values), None):
            raise refuse(error, f"which is a spreadsheet's error. {fix}")
        if is_measurement(coded):
            value = next(value for value in coded.values if "." in value)
            raise refuse(
                value,
                f"one of {len(coded.values):,} different numbers. A target needs classes: bin "
                f"the numbers, or pass --categorical {name!r}.",
            )
    if tags and (strays := _strays(coded)):
        raise refuse(strays[0], "where the run has a 0/1 label. Write 0, 1 or nothing.")
    limits.check_limit(
        f"classes in column {name!r}",
        len(coded.values),
        limits.MAX_CLASSES,
        "Leave the column out with --ignore, or name it with --labels.",
    )


def is_measurement(coded: cells.Coded) -> bool:
    """Many different fractions, which are hardly classes."""
    fractions = sum(bool(re.fullmatch(r"-?[0-9]*\.[0-9]+", value)) for value in coded.values)
    return fractions > min(100, max(10, len(coded.codes) // 4))


def _read_tags(sheet: Sheet, names: list[str], reading: Reading) -> Targets:
    chosen: dict[str | None, str | None] = {"blank": reading.blank, "minus_one": reading.minus_one}
    found: dict[str, list[np.ndarray]] = {"present": [], "unknown": []}
    for name in names:
        coded = sheet.coded(name)
        meanings = [chosen.get(said, said) for said in map(meaning, coded.values)]
        for wanted, columns in found.items():
            is_wanted = np.array([said == wanted for said in meanings], bool)
            columns.append(np.flatnonzero(is_wanted[coded.codes]))

    def matrix(columns: list[np.ndarray]) -> sparse.csc_array:
        starts = np.cumsum([0, *map(len, columns)])
        entries = (np.ones(starts[-1], bool), np.concatenate(columns), starts)
        return sparse.csc_array(entries, shape=(sheet.rows, len(names)))

    return Targets.from_tags(names, matrix(found["present"]), matrix(found["unknown"]))


def _read_classes(sheet: Sheet, names: list[str]) -> Targets:
    classes, codes = [], []
    for name in names:
        coded = sheet.coded(name)
        found = sorted(filter(None, coded.values), key=cells.natural_order)
        words = [value for value in found if cells.natural_order(value)[0]]
        if len(words) == 1 and words[0].lower() == "nan":  # how NumPy writes a missing number
            found.pop()
        elif len(words) == 1 < len(found) and meaning(words[0]) == "unknown":
            logger.warning(
                "In column %r, %r is a class beside the numbers. If it means unknown, leave those "
                "cells blank.",
                name,
                words[0],
            )
        order = sheet.classes.get(name) or found
        if name not in sheet.classes:
            cells.warn_of_look_alikes(f"column {name!r}", order)
        classes.append(tuple(order))
        codes.append(coded.positions(order))
    return Targets.from_codes(Schema(tuple(names), tuple(classes)), np.column_stack(codes))
