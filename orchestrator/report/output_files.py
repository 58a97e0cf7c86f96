"""Writing pages and review tables, and replacing only earlier ones."""

import csv
import io
import os
from typing import Any

import pyarrow as pa

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data.cells import safe_cell
from labelfleet.orchestrator.data.outputs import check_file, has_columns, head_of

REVIEW_COLUMNS = ("id", "label", "given", "score")
SUFFIXES = {"evaluation": (".html",), "review": (".csv", ".parquet", ".html")}


def suffix_of(out: storage.Location) -> str:
    return os.path.splitext(out)[1].lower()


def check_destination(flag: str, out: storage.Location, kind: str, overwrite: bool) -> None:
    def is_earlier(out: storage.Location) -> bool:
        if suffix_of(out) != ".html":
            return has_columns(out, REVIEW_COLUMNS)
        return f'<meta name="generator" content="labelfleet {kind}">'.encode() in head_of(out)[:400]

    check_file(out, flag, SUFFIXES[kind], overwrite, is_earlier, f"an earlier {kind}")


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
