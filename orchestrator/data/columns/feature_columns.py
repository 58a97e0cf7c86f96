"""A table's features: float64 with NaN for gaps, timestamps, and strings for the rest."""

import logging
import re
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from labelfleet.orchestrator.data import cells, limits
from labelfleet.orchestrator.data.columns import dates, kinds
from labelfleet.orchestrator.data.columns.names import TEXT, is_named
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.sheet import Sheet
from labelfleet.workers.errors import UserError

logger = logging.getLogger(__name__)

_WORDS = {
    **dict.fromkeys(["", "?", "-", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"], np.nan),
    "true": 1.0,
    "false": 0.0,
}
_DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+([eE][+-]?[0-9]+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?")
_FLAGS = {"category": "categorical", "text": "text", "date": "dates"}  # also the layout's keys
_LOOKED_AT = 20_000
_LARGEST = float(np.finfo(np.float32).max)

type Table = pa.Table | sparse.csr_array


def read_features(sheet: Sheet, names: list[str], options: DataOptions) -> tuple[Table, Any]:
    """A training file's features, and the JSON with which `match_features` reads later files."""
    if sheet.matrix_numbers is not None:
        numbers = sheet.matrix_numbers
        return _checked(sheet.matrix, numbers), {"numbers": [numbers.start, numbers.stop]}
    nominal = [name for name, own in sheet.classes.items() if sorted(own) != ["0", "1"]]
    given = dict.fromkeys(nominal, "category")
    for named, flag in _FLAGS.items():
        given |= dict.fromkeys(sheet.select(getattr(options, flag), f"--{flag}"), named)
    if all(name in sheet.matrix_names and name not in given for name in names):
        plain = {"names": names, "categorical": [], "sparse": True}
        return match_features(sheet, plain), plain
    _check_dense_size(sheet, len(names))
    kept: dict[str, Any] = {"names": names, "categorical": [], "sparse": False}
    kept |= {"text": [], "dates": {}}
    columns = {}
    for name in names:
        kind, column = given.get(name), sheet.column(name)
        if kind == "date" or (kind is None and dates.looks_like_dates(column)):
            columns[name], kept["dates"][name] = _dates(sheet, name, options.date_order)
        elif kind is None and (values := _numbers(sheet, name, required=False)) is not None:
            columns[name] = _finite(name, values)
        elif kind == "text" or (kind is None and _is_text(sheet, name)):
            columns[name] = sheet.text(name)
            kept["text"].append(name)
        else:
            columns[name] = _categories(sheet, name)
            kept["categorical"].append(name)
            if name not in sheet.classes:
                cells.warn_of_look_alikes(f"column {name!r}", columns[name].unique().to_pylist())
    return _table(columns, kept), kept


def kinds_of(kept: dict[str, Any]) -> dict[str, str]:
    """Number, date, category or text, for each column of a dense table."""
    found = dict.fromkeys([] if is_sparse(kept) else kept["names"], "number")
    for kind, key in _FLAGS.items():
        found |= dict.fromkeys(kept.get(key, ()), kind)
    return found


def describe(kept: dict[str, Any]) -> list[str]:
    """The columns of each kind, for people."""
    found = kinds_of(kept)
    plurals = {"number": "numbers", "date": "dates", "category": "categories", "text": "text"}
    columns = {word: [n for n in found if found[n] == kind] for kind, word in plurals.items()}
    return [f"{word}: {cells.listing(own, 4)}" for word, own in columns.items() if own]


def match_features(sheet: Sheet, kept: dict[str, Any], date_order: str | None = None) -> Table:
    """A later file's features, by name, in the order and types of the training file."""
    if "numbers" in kept and sheet.matrix_numbers is not None:
        return _renumbered(sheet, range(*kept["numbers"]))
    names = feature_names(kept)
    found = sheet.match(names)
    if absent := [name for name, own in zip(names, found, strict=True) if own is None]:
        raise UserError(
            f"the run needs feature columns that are not here: {cells.listing(absent)}. "
            "Columns are matched by name."
        )
    own_names = list(filter(None, found))
    if is_sparse(kept) and all(name in sheet.matrix_names for name in own_names):
        assert sheet.matrix is not None
        return _checked(sheet.matrix[:, [sheet.matrix_names[name] for name in own_names]], names)
    if is_sparse(kept):
        parts = (cells.to_numpy(_required_numbers(sheet, name))[:, None] for name in own_names)
        return sparse.hstack([sparse.csc_array(part) for part in parts], format="csr")
    _check_dense_size(sheet, len(names))
    kind_of, columns = kinds_of(kept), {}
    for name, own in zip(names, own_names, strict=True):
        if kind_of[name] == "date":
            columns[name], _ = _dates(sheet, own, date_order or kept["dates"][name])
        else:
            readers = {"number": _required_numbers, "category": _categories, "text": Sheet.text}
            columns[name] = readers[kind_of[name]](sheet, own)
    return _table(columns, kept)


def feature_names(kept: dict[str, Any]) -> list[str]:
    return list(map(str, range(*kept["numbers"]))) if "numbers" in kept else list(kept["names"])


def is_sparse(kept: dict[str, Any]) -> bool:
    return bool(kept.get("sparse", True))


def _table(columns: dict[str, pa.Array], kept: dict[str, Any]) -> pa.Table:
    marks = {name: {"kind": "text"} for name in kept.get("text", ())}
    arrays = [c.cast(pa.large_string()) if cells.is_text(c) else c for c in columns.values()]
    fields = [
        pa.field(n, a.type, metadata=marks.get(n)) for n, a in zip(columns, arrays, strict=True)
    ]
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def _check_dense_size(sheet: Sheet, width: int) -> None:
    if sheet.matrix is not None:
        fix = "Leave the nominal columns out with --ignore, so that the rest stays sparse."
        limits.check_limit("table cells", sheet.rows * width, limits.MAX_DENSE_CELLS, fix)


def _renumbered(sheet: Sheet, wanted: range) -> sparse.csr_array:
    own = sheet.matrix_numbers
    assert own is not None
    if sheet.vocabulary is not None and own.stop != wanted.stop and wanted.start == 0:
        raise UserError(
            f"the first line declares {len(own):,} features; the run has {len(wanted):,}."
        )
    entries = sparse.coo_array(sheet.matrix)
    columns = entries.col + own.start - wanted.start
    known = (columns >= 0) & (columns < len(wanted))
    if not known.all():
        logger.warning(
            "%s values are left out: their features lie outside the run's, %d to %d.",
            f"{(~known).sum():,}",
            wanted.start,
            wanted.stop - 1,
        )
    places = (entries.row[known], columns[known])
    shape = (sheet.rows, len(wanted))
    return _checked(sparse.csr_array((entries.data[known], places), shape=shape), wanted)


def _checked(matrix: sparse.csr_array, names: list[str] | range) -> sparse.csr_array:
    too_large = np.abs(matrix.data) > _LARGEST
    if too_large.any():
        entry = too_large.argmax()
        row = int(np.searchsorted(matrix.indptr, entry, "right"))
        raise _infinite(row, str(names[matrix.indices[entry]]))
    matrix.sort_indices()
    return matrix


def _infinite(row: int, name: str) -> UserError:
    return UserError(
        f"data row {row} has an infinite number, or one past 3e38, in column {name!r}. "
        "Correct it, or leave the cell blank to mark it as missing."
    )


def _finite(name: str, numbers: np.ndarray) -> pa.Array:
    too_large = np.abs(numbers) > _LARGEST
    if too_large.any():
        raise _infinite(int(too_large.argmax()) + 1, name)
    return cells.from_numpy(numbers)


def _required_numbers(sheet: Sheet, name: str) -> pa.Array:
    numbers = _numbers(sheet, name, required=True)
    assert numbers is not None
    return _finite(name, numbers)


def _categories(sheet: Sheet, name: str) -> pa.Array:
    coded = sheet.coded(name)
    return cells.take(cells.strings(coded.values), coded.codes)


def _dates(sheet: Sheet, name: str, order: str | None) -> tuple[pa.Array, str | None]:
    column = sheet.column(name)
    if kinds.share(sheet, name, r"^[0-9]{9,10}(\.[0-9]*)?$") > 0.8:  # Unix seconds
        milliseconds = cells.to_numpy(_required_numbers(sheet, name)) * 1000
        return pa.array(milliseconds.astype("datetime64[ms]")), order
    return dates.read_dates(name, column, order)


def _is_text(sheet: Sheet, name: str) -> bool:
    """Free text has several words in a cell and many different cells; categories recur."""
    column = sheet.text(name)
    column = cells.take(column, np.arange(0, len(column), len(column) // _LOOKED_AT + 1))
    values = column.unique()
    wordy = cells.matches(values, rf"\S\s+\S+\s+\S|{kinds.UNSPACED}{{5}}").mean() > 0.5
    spaced = cells.matches(values, rf"\S\s+\S|{kinds.UNSPACED}{{2}}").mean() > 0.5
    are_distinct = len(values) > 0.5 * cells.matches(column, ".").sum()
    if wordy or (spaced and is_named(TEXT, name)):
        return bool(are_distinct or len(values) > 50)
    return bool(spaced and are_distinct and len(values) > 20)


def _numbers(sheet: Sheet, name: str, required: bool) -> np.ndarray | None:
    """None for a column of categories. Numbers with a few other cells are a mistake."""
    column = sheet.column(name)
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return cells.to_numpy(column.cast(pa.float64(), safe=False), np.nan)
    if not required and kinds.share(sheet, name, r"\pL.*\s.*\pL") > 0.5:
        return None  # spares parsing each of a million sentences
    coded = sheet.coded(name)
    values = _without_commas(name, coded)
    parsed = [_number(value) for value in values]
    is_text = np.array([number is None for number in parsed])
    if not is_text.any():
        return np.array(parsed, np.float64)[coded.codes]
    is_number = np.array([value.lower() not in _WORDS for value in values]) & ~is_text
    counts = coded.counts()
    if required or counts[is_number].sum() >= 4 * counts[is_text].sum():
        value = coded.values[is_text.argmax()]
        fix = "" if required else f", or pass --categorical {name!r}"
        raise UserError(
            f"data row {coded.first_row(value)} has {value[:60]!r} in column {name!r}, which "
            f"holds numbers. Correct the cell, leave it blank, remove a row of units{fix}."
        )
    return None


def _number(text: str) -> float | None:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return None if "_" in text else float(text.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None


def _without_commas(name: str, coded: cells.Coded) -> list[str]:
    """Reads `0,25` and `1,200.5` where the column shows which the comma is."""
    values = coded.values
    marked = [v for v in values if _DECIMAL_COMMA.fullmatch(v) or _THOUSANDS.fullmatch(v)]
    if not marked:
        return values
    has_points = any("." in value for value in values)
    if not all(map(_THOUSANDS.fullmatch, marked)):
        return values if has_points else [value.replace(",", ".") for value in values]
    if has_points or any(value.count(",") > 1 for value in marked):
        return [value.replace(",", "") for value in values]
    raise UserError(
        f"data row {coded.first_row(marked[0])} has {marked[0]!r} in column {name!r}, where the "
        "comma could mark decimals or thousands. Write the numbers with a decimal point only."
    )
