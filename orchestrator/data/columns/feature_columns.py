"""A table's features: float64 columns with NaN for missing values, and text for categories."""

import logging
import re
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from scipy import sparse

from labelfleet.orchestrator.data import cells, limits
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
_LARGEST = float(np.finfo(np.float32).max)

Table: TypeAlias = pa.Table | sparse.csr_array


def read_features(sheet: Sheet, names: list[str], categorical: list[str]) -> tuple[Table, Any]:
    """A training file's features, and the JSON with which `match_features` reads later files."""
    if sheet.matrix_numbers is not None:
        numbers = sheet.matrix_numbers
        return _checked(sheet.matrix, numbers), {"numbers": [numbers.start, numbers.stop]}
    if all(name in sheet.matrix_names and name not in categorical for name in names):
        kept = {"names": names, "categorical": [], "sparse": True}
        return match_features(sheet, kept), kept
    _check_dense_size(sheet, len(names))
    columns = {}
    for name in names:
        is_nominal = sheet.classes.get(name, ["0", "1"]) not in (["0", "1"], ["1", "0"])
        columns[name] = _typed(sheet, name, True if is_nominal or name in categorical else None)
    text = [name for name, column in columns.items() if cells.is_text(column)]
    return _table(columns), {"names": names, "categorical": text, "sparse": False}


def match_features(sheet: Sheet, kept: dict[str, Any]) -> Table:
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
        parts = (cells.to_numpy(_typed(sheet, name, False))[:, None] for name in own_names)
        return sparse.hstack([sparse.csc_array(part) for part in parts], format="csr")
    _check_dense_size(sheet, len(names))
    categorical = set(kept["categorical"])
    pairs = zip(names, own_names, strict=True)
    return _table({name: _typed(sheet, own, name in categorical) for name, own in pairs})


def feature_names(kept: dict[str, Any]) -> list[str]:
    return list(map(str, range(*kept["numbers"]))) if "numbers" in kept else list(kept["names"])


def is_sparse(kept: dict[str, Any]) -> bool:
    return bool(kept.get("sparse", True))


def _table(columns: dict[str, pa.Array]) -> pa.Table:
    return pa.Table.from_arrays(list(columns.values()), names=list(columns))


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


def _typed(sheet: Sheet, name: str, is_categorical: bool | None) -> pa.Array:
    numbers = None if is_categorical else _numbers(sheet, name, required=is_categorical is False)
    if numbers is None:
        coded = sheet.coded(name)
        if is_categorical is None and len(coded.values) > max(3, 0.9 * sheet.rows):
            logger.warning(
                "Nearly every row has its own text in column %r, which is read as a category and "
                "so says little. Leave it out with --ignore.",
                name,
            )
        if name not in sheet.classes:
            cells.warn_of_look_alikes(f"column {name!r}", coded.values)
        return cells.strings(coded.values).take(cells.from_numpy(coded.codes))
    too_large = np.abs(numbers) > _LARGEST
    if too_large.any():
        raise _infinite(int(too_large.argmax()) + 1, name)
    return cells.from_numpy(numbers)


def _numbers(sheet: Sheet, name: str, required: bool) -> np.ndarray | None:
    """None for a column of categories. Numbers with a few other cells are a mistake."""
    column = sheet.column(name)
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return cells.to_numpy(column.cast(pa.float64(), safe=False), np.nan)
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
