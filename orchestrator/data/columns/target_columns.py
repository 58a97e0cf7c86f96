"""One column a target: 0/1 columns are tags, and any others make the data multi-dimensional."""

import logging
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from labelfleet.orchestrator.data import cells, limits
from labelfleet.orchestrator.data.choice import Candidate, Evidence, choose
from labelfleet.orchestrator.data.columns import kinds
from labelfleet.orchestrator.data.columns.kinds import meaning
from labelfleet.orchestrator.data.columns.label_lists import Labels
from labelfleet.orchestrator.data.options import DataOptions, cells_of
from labelfleet.orchestrator.data.sheet import Sheet
from labelfleet.workers.errors import UserError
from labelfleet.workers.targets import Schema, Targets

logger = logging.getLogger(__name__)

_SPREADSHEET_ERROR = re.compile(r"#(REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!)")
_FEWEST_GAPS = 5  # in a column with no 0, to show that its author writes none


@dataclass
class Reading:
    """What cells mean. Fields that are None get settled from the file, and a run keeps them."""

    tags: bool | None
    blank: str | None
    minus_one: str | None
    zero: str | None
    ticked: list[str] | None  # columns of 1s and blanks, where a blank is absent


def read_target_columns(
    sheet: Sheet,
    names: list[str],
    options: DataOptions,
    layout: dict[str, Any] | None,
    has_numbers: bool,
) -> Labels:
    """`has_numbers` says whether the rows have numeric features."""
    known = layout or {}
    reading = Reading(
        known.get("tags"),
        options.blank or known.get("blank"),
        options.minus_one or known.get("minus_one"),
        options.zero or known.get("zero"),
        [] if options.blank else layout.get("ticked", []) if layout else None,
    )
    forced = sheet.select(options.categorical, "--categorical") + known.get("as_classes", [])
    targets, notes = _read(sheet, names, reading, has_numbers, forced)
    if layout is not None:  # the run's spelling, where this file has another
        spelling = dict(zip(sheet.match(layout["targets"]), layout["targets"], strict=True))
        own = tuple(spelling.get(name, name) for name in names)
        targets = replace(targets, schema=replace(targets.schema, names=own))
    else:
        _refuse_unlearnable(targets)
    kind = "0/1 label" if reading.tags else "multi-class target"
    notes.insert(0, f"{len(names):,} {kind} columns: {cells.listing(names)}")
    return Labels(
        targets, asdict(reading) | {"as_classes": [n for n in names if n in forced]}, notes
    )


def _read(
    sheet: Sheet, names: list[str], reading: Reading, has_numbers: bool, as_classes: list[str]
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
    totals: Counter[str | None] = Counter()
    slips, ticked, has_classes = {}, [], False
    for name, coded in sheet.each_coded(names):
        declared = sheet.classes.get(name)
        _check_cells(name, coded, declared, reading.tags, name in as_classes)
        own: Counter[str | None] = Counter()
        for value, count in zip(coded.values, coded.counts(), strict=True):
            own[meaning(value)] += int(count)
        totals += own
        if own["present"] and not own["absent"] and own["blank"] >= _FEWEST_GAPS:
            ticked.append(name)
        if name in as_classes or None in map(meaning, declared or ()):
            has_classes = True
        elif own[None] and kinds.has_slips(coded):
            slips[name] = coded
        elif own[None]:
            has_classes = True
    _refuse_slips(slips, has_classes, reading)
    is_arff = "ARFF" in sheet.format
    has_zeros = totals["absent"] > 0 or any("0" in sheet.classes.get(n, ()) for n in names)

    if totals["minus_one"] and reading.minus_one is None and not has_classes:
        is_scale = has_numbers and not totals["blank"] and not reading.tags
        readings = _minus_ones(totals, has_zeros, is_scale)
        question = "the label columns hold -1, 0 and 1, which data sets use in different ways."
        reading.minus_one, zero = choose(question, readings) or (None, None)
        reading.zero = reading.zero or zero
    if reading.tags is None:
        reading.tags = not (has_classes or (totals["minus_one"] and reading.minus_one == "class"))
    if not reading.tags:
        notes = [f"{totals['blank']:,} blank cells are unknown"] if totals["blank"] else []
        notes += ["-1 is a class (--minus-one)"] * bool(totals["minus_one"] and not has_classes)
        return _read_classes(sheet, names), notes

    if totals["blank"] and reading.blank is None:
        reading.blank = "unknown" if has_zeros or totals["minus_one"] or is_arff else "absent"
    if reading.ticked is None:
        is_needed = reading.blank == "unknown" and reading.minus_one != "absent" and not is_arff
        reading.ticked = ticked if is_needed else []
    notes = []
    if totals["blank"]:
        notes.append(f"{totals['blank']:,} blank cells are {reading.blank} (--blank)")
    if reading.ticked:
        notes.append(f"blanks are absent in {cells.listing(reading.ticked)}, which never has a 0")
    if totals["minus_one"]:
        notes.append(f"{totals['minus_one']:,} cells of -1 are {reading.minus_one} (--minus-one)")
    if totals["unknown"]:
        notes.append(f"{totals['unknown']:,} cells such as NA or ? are unknown")
    return _read_tags(sheet, names, reading), notes


def _minus_ones(
    totals: Counter[str | None], has_zeros: bool, is_scale: bool
) -> Iterator[Candidate[tuple[str, str | None]]]:
    """What -1 and 0 mean. Most cells of tags are absent ones, so the commonest value tells."""
    minus, zeros = totals["minus_one"], totals["absent"]
    if not has_zeros:
        yield Candidate(("absent", None), Evidence.STRONG, "--minus-one absent", "there is no 0")
    is_rare = 50 * minus < totals.total()
    evidence = Evidence.FAIR if is_rare or not is_scale else Evidence.WEAK
    reason = "as in CheXpert: 0 is absent, -1 is uncertain"
    yield Candidate(("unknown", None), evidence, "--minus-one unknown", reason)
    if minus > max(zeros * (3 if is_scale else 1), totals["blank"]):
        flags, reason = "--minus-one absent --zero unknown", "as in Pascal VOC: 0 is difficult"
        yield Candidate(("absent", "unknown"), Evidence.FAIR, flags, reason)
    if is_scale:
        yield Candidate(("class", None), Evidence.FAIR, "--minus-one class", "three classes")


def _refusal(name: str, coded: cells.Coded, value: str, problem: str) -> UserError:
    return UserError(
        f"data row {coded.first_row(value)} has {value[:60]!r} in column {name!r}, {problem}"
    )


def _refuse_slips(slips: dict[str, cells.Coded], has_classes: bool, reading: Reading) -> None:
    """Beside other multi-class targets, a rare number is a rare class."""
    for name, coded in slips.items():
        value = kinds.strays(coded)[0]
        if reading.tags is None and (not has_classes or cells.natural_order(value)[0]):
            typed = shlex.quote(cells_of(list(slips)))
            fix = f"Correct it, or pass --categorical {typed} if these are its classes."
            raise _refusal(name, coded, value, f"where the other rows have 0 or 1. {fix}")


def _check_cells(
    name: str, coded: cells.Coded, declared: list[str] | None, tags: bool | None, forced: bool
) -> None:
    def refuse(value: str, problem: str) -> UserError:
        return _refusal(name, coded, value, problem)

    if declared is not None:
        if undeclared := sorted(set(coded.values).difference(declared, [""])):
            raise refuse(undeclared[0], "which its @attribute line does not declare.")
    elif not forced:
        fix = f"Correct it, or pass --categorical {name!r} if these are its classes."
        if error := next(filter(_SPREADSHEET_ERROR.fullmatch, coded.values), None):
            raise refuse(error, f"which is a spreadsheet's error. {fix}")
        if kinds.is_measurement(coded):
            value = next(value for value in coded.values if "." in value)
            raise refuse(
                value,
                f"one of {len(coded.values):,} different numbers. A target needs classes: bin "
                f"the numbers, or pass --categorical {name!r}.",
            )
    if tags and (strays := kinds.strays(coded)):
        raise refuse(strays[0], "where the run has a 0/1 label. Write 0, 1 or nothing.")
    limits.check_limit(
        f"classes in column {name!r}",
        len(coded.values),
        limits.MAX_CLASSES,
        "Leave the column out with --ignore, or name it with --labels.",
    )


def _refuse_unlearnable(targets: Targets) -> None:
    names = targets.schema.names
    for name, classes in zip(names, targets.schema.classes or (), strict=False):
        if not classes:
            raise UserError(f"target column {name!r} is empty. Leave it out with --ignore.")
    if targets.schema.is_tags:
        present, gaps = targets.counts(), np.bincount(targets.unknown.indices, minlength=len(names))
        hopeless = (present > 0) & (gaps >= _FEWEST_GAPS) & (present + gaps == len(targets))
        if hopeless.any():
            raise UserError(
                f"every cell of {cells.listing([names[i] for i in np.flatnonzero(hopeless)])} is "
                "1 or unknown, so every row would get the label. Write 0 where it is absent, "
                "pass --blank absent or --minus-one absent, or leave it out with --ignore."
            )


def _read_tags(sheet: Sheet, names: list[str], reading: Reading) -> Targets:
    chosen = {"blank": reading.blank, "minus_one": reading.minus_one, "absent": reading.zero}
    ticked = set(sheet.match(reading.ticked or []))
    found: dict[str, list[np.ndarray]] = {"present": [], "unknown": []}
    for name, coded in sheet.each_coded(names):
        own = chosen | {"blank": "absent"} if name in ticked else chosen
        meanings = [own.get(str(plain), plain) for plain in map(meaning, coded.values)]
        for wanted, columns in found.items():
            columns.append(coded.where([one == wanted for one in meanings]).astype(np.int32))

    def matrix(columns: list[np.ndarray]) -> sparse.csc_array:
        starts = np.cumsum([0, *map(len, columns)])
        starts = starts.astype(np.int32) if starts[-1] < 2**31 else starts
        entries = (np.ones(starts[-1], bool), np.concatenate(columns), starts)
        return sparse.csc_array(entries, shape=(sheet.rows, len(names)))

    return Targets.from_tags(names, matrix(found["present"]), matrix(found["unknown"]))


def _read_classes(sheet: Sheet, names: list[str]) -> Targets:
    classes, codes = [], []
    for name, coded in sheet.each_coded(names):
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
