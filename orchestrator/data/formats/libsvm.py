"""Multi-label libsvm files, and the Extreme Classification Repository's, which add a first line."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from labelfleet.orchestrator.data import cells, limits
from labelfleet.orchestrator.data.formats.text_files import lines_of
from labelfleet.orchestrator.data.sheet import Sheet
from labelfleet.workers.errors import UserError

_SIZES = re.compile(rb"\s*([0-9]+) +([0-9]+) +([0-9]+) *\n")
_LABELS = r"[^\s:,]+(?:, ?[^\s:,]+)*+,?(?!\S)"
_QUERY = r"(?:[ \t]*qid:([0-9]+))?"
_LINE = re.compile(rf"\s*+({_LABELS})?{_QUERY}((?:\s*+[0-9]++:[^\s:]++)*+)\s*")
_START = re.compile(
    rf"(?:[\w.+-]+(?:, ?[\w.+-]+)*,?[ \t])?{_QUERY}[ \t]*[0-9]+:[-+.0-9eE]+(?:\s|$)"
)


def recognises(data: bytes) -> bool:
    head = islice(lines_of(data), 50)
    lines = [line.rstrip("\n") for line in head if not line.startswith("#")]
    return any(map(_START.match, lines)) and (
        _START.match(lines[0]) is not None
        or re.fullmatch(rf"[0-9., ]*{_QUERY}\s*", lines[0]) is not None
    )


def _lines(data: bytes, first: int, keep_blank: bool) -> Iterator[tuple[int, str, str, str]]:
    """The number, labels, query and entries of each row, from line `first`."""
    for number, line in islice(enumerate(lines_of(data), 1), first - 1, None):
        content, comment, _ = line.partition("#")
        if (comment and not content.strip()) or (line == "\n" and not keep_blank):
            continue
        if (parts := _LINE.fullmatch(content)) is None:
            raise UserError(f"line {number} is not of the form `3,17 1:0.5 8:1`: {line[:60]!r}.")
        yield number, parts[1] or "", parts[2] or "", parts[3]


def read(data: bytes) -> Sheet:
    sizes = _SIZES.match(data)
    first = sizes[0].count(b"\n") + 1 if sizes else 1
    # Blank lines are rows only if the declared count needs them.
    keep_blank = sizes is not None and data.rstrip(b"\n").count(b"\n") - first + 2 <= int(sizes[1])
    data = data.rstrip(b"\n") if keep_blank else data
    blocks = []
    for block in cells.blocks_of(_lines(data, first, keep_blank), 4096):
        own, labels, queries, entries = zip(*block, strict=True)
        counts = np.array([entry.count(":") for entry in entries])
        texts = (cells.strings(labels), cells.strings(queries))
        blocks.append((*texts, np.array(own), counts, *_parse_entries(entries, own)))
    if not blocks:
        raise UserError("there are no data rows.")
    tags, groups = (pa.chunked_array([block[n] for block in blocks]) for n in (0, 1))
    numbers, counts, indices, values = (np.concatenate([b[n] for b in blocks]) for n in range(2, 6))
    del blocks
    starts = np.concatenate([[0], np.cumsum(counts)])
    highest = int(indices.max(initial=0))
    if sizes:
        rows, width, n_labels = map(int, sizes.groups())
        if rows != len(tags):
            raise UserError(
                f"the first line declares {rows:,} rows, but there are {len(tags):,}. "
                "Correct it, if the file is not cut short."
            )
        if highest >= width:
            line_number = numbers[np.searchsorted(starts, indices.argmax(), "right") - 1]
            raise UserError(
                f"line {line_number} has feature {highest}, but the first line declares "
                f"{width:,} features, numbered from 0."
            )
        limits.check_limit("labels", n_labels, limits.MAX_LABELS, "Check the first line.")
        columns = range(width)
    else:
        columns = range(min(1, int(indices.min(initial=1))), highest + 1)
    limits.check_limit("features", columns.stop, limits.MAX_FEATURES, "Number them from 0 or 1.")

    name = "Extreme Classification Repository" if sizes else "libsvm"
    sheet = Sheet.of(name, ["labels"], [pc.split_pattern(tags, ",")])
    if cells.occurring(groups, "0123456789"):
        sheet.put("qid", groups)
    sheet.matrix = sparse.csr_array(
        (values, (indices - columns.start).astype(np.int32), starts), (len(tags), len(columns))
    )
    sheet.matrix.sum_duplicates()
    if sheet.matrix.nnz < len(values):
        row = np.argmax(np.diff(sheet.matrix.indptr) < counts)
        raise UserError(f"line {numbers[row]} gives a feature twice. Give each once.")
    sheet.matrix_numbers = columns
    sheet.vocabulary = [str(label) for label in range(n_labels)] if sizes else None
    return sheet


def _parse_entries(entries: Sequence[str], numbers: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    def parse(text: str) -> np.ndarray:
        return np.fromstring(text.replace(":", " "), sep=" ") if text.strip() else np.empty(0)

    try:
        flat = parse(" ".join(entries))
    except ValueError:
        for number, entry in zip(numbers, entries, strict=True):
            try:
                parse(entry)
            except ValueError:
                raise UserError(f"line {number} has a value that is not a number.") from None
        raise
    return flat[0::2].clip(max=2**31 - 2).astype(np.int32), flat[1::2].copy()
