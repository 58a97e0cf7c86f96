"""Writing pages and review tables, and replacing only earlier ones."""

import csv
import io
import os
from typing import Any

import pyarrow as pa

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data.cells import safe_cell
from labelfleet.workers.errors import UserError

REVIEW_COLUMNS = ("id", "label", "given", "score")
SUFFIXES = {"evaluation": (".html",), "review": (".csv", ".parquet", ".html")}


def suffix_of(out: storage.Location) -> str:
    return os.path.splitext(out)[1].lower()


def check_destination(flag: str, out: storage.Location, kind: str, overwrite: bool) -> None:
    if suffix_of(out) not in SUFFIXES[kind] or storage.is_folder(out):
        raise UserError(f"{flag} {out} must be a file that ends in {', '.join(SUFFIXES[kind])}.")
    if not overwrite and storage.is_file(out) and not _is_earlier(out, kind):
        raise UserError(f"{flag} {out} is no earlier {kind}; add --overwrite to replace it.")


def _is_earlier(out: storage.Location, kind: str) -> bool:
    from pyarrow import parquet

    with storage.open_input(out) as file:
        if suffix_of(out) == ".parquet":
            try:
                return tuple(parquet.read_schema(file).names) == REVIEW_COLUMNS
            except pa.ArrowInvalid:
                return False
        start = file.read(400)
    if suffix_of(out) == ".csv":
        return start.splitlines()[:1] == [",".join(REVIEW_COLUMNS).encode()]
    return f'<meta name="generator" content="labelfleet {kind}">'.encode() in start


def write_table(columns: dict[str, list[Any]], out: storage.Location) -> None:
    if suffix_of(out) == ".parquet":
        from pyarrow import parquet

        with storage.open_output(out) as file:
            parquet.write_table(pa.table(columns), file)
        return
    text = io.StringIO()
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    safe = ([safe_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(safe)
    storage.write_text(out, text.getvalue())
