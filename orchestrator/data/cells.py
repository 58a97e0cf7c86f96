"""Arrow columns as text, codes and NumPy arrays.

`pyarrow.array` and `Array.to_numpy` import pandas where it is installed, which takes longer than
reading most files, so arrays cross over here as buffers.
"""

import itertools
import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

logger = logging.getLogger(__name__)

type Column = pa.Array | pa.ChunkedArray

# A spreadsheet runs a cell that starts like this, and in some locales `;` starts a cell too.
FORMULA_START = r"['\s]*[=+\-@\t\r]"
_FORMULA = re.compile(rf"(^|;)(?={FORMULA_START})")
_SIGNED_NUMBER = re.compile(r"[+-][0-9]+(\.[0-9]+)?")
_SHORT_NUMBER = re.compile(r"[+-]?[0-9]{1,15}(\.[0-9]+)?")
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
    if column.num_chunks == 1:
        return column.chunk(0)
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
    blocks = []
    for block in blocks_of(texts):
        encoded = [text.encode(errors="replace") for text in block]
        buffers = [None, pa.py_buffer(_offsets(encoded)), pa.py_buffer(b"".join(encoded))]
        blocks.append(pa.Array.from_buffers(pa.large_string(), len(encoded), buffers))
    return whole(pa.chunked_array(blocks, pa.large_string()))


def string_lists(rows: Iterable[Sequence[str]]) -> pa.Array:
    blocks = [
        pa.LargeListArray.from_arrays(
            from_numpy(_offsets(block)), strings(item for row in block for item in row)
        )
        for block in blocks_of(rows)
    ]
    return whole(pa.chunked_array(blocks, pa.large_list(pa.large_string())))


def blocks_of[T](items: Iterable[T], size: int = 2**15) -> Iterator[tuple[T, ...]]:
    """Python's objects are large, so only a block of them exists at a time."""
    return itertools.batched(items, size)


def each(column: Column) -> Iterator[Any]:
    for start in range(0, len(column), 2**15):
        yield from column[start : start + 2**15].to_pylist()


def take(column: Column, rows: np.ndarray) -> Column:
    return column.take(from_numpy(rows))


def _text_bytes(column: Column) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each chunk's offsets, and the bytes between the first and the last."""
    kind = np.int64 if pa.types.is_large_string(column.type) else np.int32
    for chunk in filter(len, getattr(column, "chunks", [column])):
        _, offsets, data = chunk.buffers()
        offsets = np.frombuffer(offsets, kind, len(chunk) + 1, chunk.offset * kind().itemsize)
        yield offsets, np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]


def occurring(text: Column, marks: Iterable[str]) -> list[str]:
    """Those of `marks` that may occur in a cell; far quicker than a search of each cell."""
    chunks = [data.tobytes() for _, data in _text_bytes(text)]
    return [mark for mark in marks if any(mark.encode() in chunk for chunk in chunks)]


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
    text = column if is_text(column) and column.nbytes < 2**31 else column.cast(pa.large_string())
    if pa.types.is_floating(column.type):
        text = pc.if_else(pc.is_nan(column), blank, text)
    elif pa.types.is_boolean(column.type):
        text = pc.utf8_capitalize(text)
    text = text.fill_null(blank.cast(text.type)) if text.null_count else text
    # As signed bytes, spaces and all that is not ASCII lie at or below 32.
    if any(data.view(np.int8).min(initial=127) <= 32 for _, data in _text_bytes(text)):
        text = pc.utf8_trim_whitespace(text)
    return whole(text)


def matches(text: Column, pattern: str) -> np.ndarray:
    """(rows,) whether each cell contains the regular expression, in any letter case."""
    return to_numpy(pc.match_substring_regex(text, pattern, ignore_case=True))


def clean_name(text: str) -> str:
    """One spelling for text that looks the same: macOS stores accents as separate characters."""
    return unicodedata.normalize("NFC", text.replace("\N{NO-BREAK SPACE}", " ").strip("\0").strip())


def natural_order(text: str) -> tuple[int, float, str]:
    """Sorts numbers by value, before words."""
    if _SHORT_NUMBER.fullmatch(text):
        return 0, float(text), text
    return 1, 0, text


def encode(column: Column) -> tuple[pa.Array, np.ndarray]:
    """The distinct values, in order of appearance, and each row's place among them."""
    encoded = whole(column).dictionary_encode("encode")
    return encoded.dictionary, to_numpy(encoded.indices)


def first_rows(codes: np.ndarray) -> np.ndarray:
    """The row at which each of the codes that `encode` gives first occurs."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))


@dataclass(frozen=True)
class Coded:
    """A column as its distinct texts, in order of appearance, and each row's place among them."""

    values: list[str]
    codes: np.ndarray

    @classmethod
    def of(cls, column: Column) -> "Coded":
        if digits := cls._of_digits(column):
            return digits
        if not (is_text(column) or pa.types.is_integer(column.type) or column.type == pa.float64()):
            column = as_text(column)
        distinct, codes = encode(column)
        texts = as_text(distinct).to_pylist()
        return cls(texts, codes).renamed(texts)

    @classmethod
    def _of_digits(cls, column: Column) -> "Coded | None":
        """Ten times quicker, for a long column whose cells are all 0 or 1."""
        if len(column) < 1000 or not is_text(column) or column.null_count:
            return None
        chunks = []
        for offsets, data in _text_bytes(column):
            if len(data) != len(offsets) - 1 or (offsets[1:] == offsets[:-1]).any():
                return None
            chunks.append(data)
        codes = np.concatenate(chunks)
        first = chr(codes[0])
        codes ^= ord(first)
        if first not in "01" or codes.max() != 1:
            return None
        return cls([first, "10"[int(first)]], codes)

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
        if len(self.values) == 2:
            ones = np.count_nonzero(self.codes)
            return np.array([len(self.codes) - ones, ones])
        return np.bincount(self.codes, minlength=len(self.values))

    def where(self, wanted: Sequence[bool]) -> np.ndarray:
        """The rows whose value is wanted."""
        if sum(wanted) == 1:
            return np.flatnonzero(self.codes == list(wanted).index(True))
        return np.flatnonzero(np.array(wanted, bool)[self.codes] if any(wanted) else [])

    def first_row(self, value: str) -> int:
        """Counted from 1, for messages."""
        return int(np.argmax(self.codes == self.values.index(value))) + 1


def category_name(text: str) -> str:
    if text.isascii() and text.isalnum():
        return text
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
