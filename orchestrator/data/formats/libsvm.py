"""Multi-label libsvm files, and the Extreme Classification Repository's, which add a first line."""

import re

import numpy as np
from scipy import sparse

from labelfleet.orchestrator.data import cells, limits
from labelfleet.orchestrator.data.sheet import Sheet
from labelfleet.workers.errors import UserError

_SIZES = re.compile(r"\s*([0-9]+) +([0-9]+) +([0-9]+) *\n")
_LABELS = r"[^\s:,]+(?:, ?[^\s:,]+)*+,?(?!\S)"
_LINE = re.compile(rf"\s*+({_LABELS})?((?:\s*+[0-9]++:[^\s:]++)*+)\s*")
_START = re.compile(r"^(?:[\w+-]+(?:, ?[\w+-]+)*[ \t])?[ \t]*[0-9]+:[-+.0-9eE]+(?:\s|$)", re.M)


def recognises(text: str) -> bool:
    lines = [line for line in text[:200_000].split("\n", 50)[:50] if not line.startswith("#")]
    found = [line for line in lines if _START.match(line)]
    return bool(found) and (
        _START.match(lines[0]) is not None or re.fullmatch(r"[0-9, ]*", lines[0]) is not None
    )


def read(text: str) -> Sheet:
    sizes = _SIZES.match(text)
    labels, entries, numbers = [], [], []
    for number, line in enumerate(text.rstrip("\n").split("\n"), 1):
        content, comment, _ = line.partition("#")
        if (sizes and number <= sizes[0].count("\n")) or (comment and not content.strip()):
            continue
        if not line and not sizes:
            continue
        parts = _LINE.fullmatch(content)
        if parts is None:
            raise UserError(f"line {number} is not of the form `3,17 1:0.5 8:1`: {line[:60]!r}.")
        labels.append(parts[1].rstrip(",").split(",") if parts[1] else [])
        entries.append(parts[2])
        numbers.append(number)
    if sizes and len(labels) > int(sizes[1]):  # blank lines are rows only if the count needs them
        kept = [row for row in range(len(labels)) if labels[row] or entries[row]]
        labels, entries = [labels[row] for row in kept], [entries[row] for row in kept]
        numbers = [numbers[row] for row in kept]

    starts = np.cumsum([0, *(entry.count(":") for entry in entries)])
    indices, values = _parse_entries(entries, numbers)
    highest = int(indices.max(initial=0))
    if sizes:
        rows, width, n_labels = map(int, sizes.groups())
        if rows != len(labels):
            raise UserError(
                f"the first line declares {rows:,} rows, but there are {len(labels):,}. "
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
    sheet = Sheet.of(name, ["labels"], [cells.string_lists(labels)])
    sheet.matrix = sparse.csr_array(
        (values, (indices - columns.start).astype(np.int32), starts), (len(labels), len(columns))
    )
    sheet.matrix.sum_duplicates()
    if sheet.matrix.nnz < len(values):
        row = np.argmax(np.diff(sheet.matrix.indptr) < [entry.count(":") for entry in entries])
        raise UserError(f"line {numbers[row]} gives a feature twice. Give each once.")
    sheet.matrix_numbers = columns
    sheet.vocabulary = [str(label) for label in range(n_labels)] if sizes else None
    return sheet


def _parse_entries(entries: list[str], numbers: list[int]) -> tuple[np.ndarray, np.ndarray]:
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
    return flat[0::2].clip(max=2**53).astype(np.int64), flat[1::2].copy()
