"""Arrow columns as text, codes and NumPy arrays.

`pyarrow.array` and `Array.to_numpy` import pandas where it is installed, which takes longer than
reading most files, so arrays cross over here as buffers.
"""

import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

logger = logging.getLogger(__name__)

Column: TypeAlias = pa.Array | pa.ChunkedArray

# A spreadsheet runs a cell that starts like this, and in some locales `;` starts a cell too.
FORMULA_START = r"['\s]*[=+\-@\t\r]"
_FORMULA = re.compile(rf"(^|;)(?={FORMULA_START})")
_SIGNED_NUMBER = re.compile(r"[+-][0-9]+(\.[0-9]+)?")
_WHOLE_WITH_POINT = re.compile(r"(-?[0-9]+)\.0+")


def safe_cell(text: str) -> str:
    """`text` with an apostrophe before whatever would run as a formula. Reading removes it."""
    return text if _SIGNED_NUMBER.fullmatch(text) else _FORMULA.sub(r"\1'", text)


def undo_safe_cells(column: Column) -> Column:
    return pc.replace_substring_regex(column, rf"(^|;)'({FORMULA_START})", r"\1\2")


def from_numpy(values: np.ndarray) -> pa.Array:
    buffers = [None, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def to_numpy(column: Column, fill: float = 0) -> np.ndarray:
    """A read-only array of a numeric or boolean column, with `fill` for nulls."""
    array = whole(column)
    if pa.types.is_boolean(array.type):
        return to_numpy(array.cast(pa.uint8()), fill).view(bool)
    if array.null_count:
        array = array.fill_null(from_numpy(np.array([fill]))[0].cast(array.type))
    return np.from_dlpack(array)


def whole(column: Column) -> pa.Array:
    if isinstance(column, pa.Array):
        return column
    return column.combine_chunks() if column.num_chunks else pa.nulls(0, column.type)


def plain(column: Column) -> Column:
    """Without dictionaries and views, which few of Arrow's functions take."""
    if pa.types.is_dictionary(column.type):
        kind = pa.dictionary(pa.int64(), _plain_type(column.type.value_type))
        column = column.cast(kind)
    kind = _plain_type(column.type)
    return column if kind == column.type else column.cast(kind)


def _plain_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return _plain_type(kind.value_type)
    if isinstance(kind, pa.ListType | pa.LargeListType):
        inner = _plain_type(kind.value_type)
        return kind if inner == kind.value_type else pa.large_list(inner)
    views = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return views.get(kind, kind)


def strings(texts: Iterable[str]) -> pa.Array:
    encoded = [text.encode(errors="replace") for text in texts]
    buffers = [None, pa.py_buffer(_offsets(encoded)), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(encoded), buffers)


def string_lists(rows: Sequence[Sequence[str]]) -> pa.Array:
    items = strings(item for row in rows for item in row)
    return pa.LargeListArray.from_arrays(from_numpy(_offsets(rows)), items)


def _offsets(rows: Sequence[Sequence[object]]) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(np.fromiter(map(len, rows), np.int64, len(rows)))])


def is_list(column: Column) -> bool:
    return isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_text(column: Column) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def is_scalar(column: Column) -> bool:
    return not (pa.types.is_nested(column.type) or column.type in (pa.binary(), pa.large_binary()))


def as_text(column: Column) -> pa.Array:
    """Trimmed text, with the empty string for nulls and NaN."""
    blank = strings([""])[0]
    text = column.cast(pa.large_string())
    if pa.types.is_floating(column.type):
        text = pc.if_else(pc.is_nan(column), blank, text)
    elif pa.types.is_boolean(column.type):
        text = pc.utf8_capitalize(text)
    return whole(pc.utf8_trim_whitespace(text.fill_null(blank)))


def matches(text: Column, pattern: str) -> np.ndarray:
    """(rows,) whether each cell contains the regular expression, in any letter case."""
    return to_numpy(pc.match_substring_regex(text, pattern, ignore_case=True))


def clean_name(text: str) -> str:
    """One spelling for text that looks the same: macOS stores accents as separate characters."""
    return unicodedata.normalize("NFC", text.replace("\N{NO-BREAK SPACE}", " ").strip("\0").strip())


def natural_order(text: str) -> tuple[int, float, str]:
    """Sorts numbers by value, before words."""
    if re.fullmatch(r"[+-]?[0-9]{1,15}(\.[0-9]+)?", text):
        return 0, float(text), text
    return 1, 0, text


@dataclass(frozen=True)
class Coded:
    """A column as its distinct texts, in order of appearance, and each row's place among them."""

    values: list[str]
    codes: np.ndarray

    @classmethod
    def of(cls, column: Column) -> "Coded":
        encoded = whole(column if is_text(column) else as_text(column)).dictionary_encode("encode")
        texts = as_text(encoded.dictionary).to_pylist()
        return cls(texts, to_numpy(encoded.indices)).renamed(texts)

    @classmethod
    def of_categories(cls, column: Column) -> "Coded":
        """As `of`, but `2.0` is `2`: pandas adds the point to a column that has a blank."""
        coded = cls.of(column)
        return coded.renamed([category_name(value) for value in coded.values])

    def renamed(self, names: Sequence[str]) -> "Coded":
        """With `names` for `values`; equal names become one value."""
        values = list(dict.fromkeys(names))
        if len(values) == len(names):
            return Coded(values, self.codes)
        return Coded(values, Coded(list(names), self.codes).positions(values))

    def positions(self, order: Sequence[str]) -> np.ndarray:
        """(rows,) each row's place in `order`, or -1."""
        place = {value: index for index, value in enumerate(order)}
        return np.array([place.get(value, -1) for value in self.values], np.int32)[self.codes]

    def counts(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.values))

    def first_row(self, value: str) -> int:
        """Counted from 1, for messages."""
        return int(np.argmax(self.codes == self.values.index(value))) + 1


def category_name(text: str) -> str:
    number = _WHOLE_WITH_POINT.fullmatch(text)
    return number[1] if number else clean_name(text)


def warn_of_look_alikes(where: str, values: Iterable[str]) -> None:
    """`Sky` and `sky.` may be slips for `sky`, or may not be, so they stay as typed."""
    first: dict[str, str] = {}
    pairs = []
    for value in values:
        plain = unicodedata.normalize("NFKC", value).casefold().rstrip(".")
        if len(plain) > 1 and first.setdefault(plain, value) != value:
            pairs.append(f"{first[plain]} / {value}")
    if pairs:
        logger.warning(
            "In %s, spellings that differ only in letter case, width or a final period are kept "
            "apart: %s. If they mean the same, spell them alike.",
            where,
            listing(pairs),
        )


def listing(names: Sequence[str], most: int = 6) -> str:
    """A few of `names`, for a message."""
    shown = ", ".join(repr(name[:60]) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
