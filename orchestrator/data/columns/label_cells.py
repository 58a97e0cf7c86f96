"""Cells of text as lists of labels: split at a separator, or parsed as a list or an object."""

import ast
import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.data.structured import labels_in
from labelfleet.workers.errors import UserError

BRACKETED = (
    r"""^(\[[^\[\]]*\]|\{[^{}]*\}|[\[({]\s*['"\[{](?s:.*)[\])}]|set\(\)|\([0-9., ]*,[0-9., ]*\)"""
    r"|\(\)|([a-z]+\.)?(tensor|array)\(\s*\[(?s:.*)\))$"
)
_STRING = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_PRINTED = re.compile(r"(?:\w+\.)?(?:tensor|array)\(\s*(\[.*\])(?:,[^\[\]]*)?\)", re.I | re.DOTALL)
_SCALAR = re.compile(r"(?:np\.\w+|tensor)\(([^()]*)\)")


def is_bracketed(text: cells.Column) -> np.ndarray:
    return (
        cells.matches(text, BRACKETED)
        if cells.occurring(text, "[({")
        else np.zeros(len(text), bool)
    )


def split_cells(text: pa.Array, separator: str) -> pa.Array:
    if not is_bracketed(text).any():
        if separator == " ":
            return pc.utf8_split_whitespace(text)
        if separator:
            return pc.split_pattern(text, separator)
        return pa.LargeListArray.from_arrays(cells.from_numpy(np.arange(len(text) + 1)), text)
    distinct, codes = cells.encode(text)

    def parsed() -> Iterator[list[str]]:
        pairs = zip(cells.each(distinct), is_bracketed(distinct), strict=True)
        for code, (cell, is_list) in enumerate(pairs):
            try:
                yield _items(cell) if is_list else cell.split(separator) if separator else [cell]
            except UserError as error:
                row = np.argmax(codes == code) + 1
                raise UserError(f"data row {row} has {cell[:60]!r}, {error}") from None

    return cells.take(cells.string_lists(parsed()), codes)


def _items(cell: str) -> list[str]:
    cell = printed[1] if (printed := _PRINTED.fullmatch(cell)) else cell
    inner = cell.removeprefix("set")[1:-1]
    if "..." in inner and "..." in re.sub(_STRING, "", inner):
        raise UserError(
            "which was cut short with '...' when it was printed. Export it again with .tolist()."
        )
    if "'" not in inner and '"' not in inner:
        inner = _SCALAR.sub(r"\1", inner).strip(" \n[]")
        items = re.split("[,;]", inner) if re.search("[,;]", inner) else inner.split()
        return [item.strip() for item in items if item.strip()]
    if "\\" not in inner and '"' not in inner:  # the usual Python list, without a parser's cost
        parts = inner.split("'")
        if len(parts) % 2 and not "".join(parts[0::2]).strip(", \n"):
            return parts[1::2]
    # NumPy prints lists without commas, where Python would join the strings.
    is_flat = not re.sub(r"np\.str_\(|[,\s)]", "", re.sub(_STRING, "", inner))
    with suppress(ValueError, RecursionError, AttributeError, TypeError):
        return labels_in(json.loads(cell))
    if cell.startswith("{") and "'" not in inner and ":" not in inner:  # PostgreSQL's arrays
        return next(csv.reader([inner.replace("\n", " ")], skipinitialspace=True))
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError, AttributeError, TypeError):
        if is_flat:
            return [ast.literal_eval(item) for item in re.findall(_STRING, inner)]
        return labels_in(ast.literal_eval(cell))
    raise UserError("which is not a sound list of labels. Write it as a;b or as a JSON list.")
