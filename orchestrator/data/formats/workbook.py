"""An Excel workbook's sheet, read as the CSV file that Excel would save."""

import csv
import datetime
import io
import shlex
import warnings
import zipfile
from typing import Any

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data import cells, limits
from labelfleet.orchestrator.data.choice import Candidate, Evidence, choose
from labelfleet.orchestrator.data.formats import delimited
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.sheet import Sheet
from labelfleet.workers.errors import UserError


def read(source: str, options: DataOptions) -> Sheet:
    import openpyxl

    stored = storage.read_bytes(source)
    try:
        size = sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(stored)).infolist())
        limits.check_expansion(len(stored), size)
        limits.check_memory(5 * size)
        with warnings.catch_warnings(action="ignore"):  # about styles
            book = openpyxl.load_workbook(io.BytesIO(stored), read_only=True, data_only=True)
            wanted = [page for page in book.worksheets if page.title == options.sheet]
            shown = [page for page in book.worksheets if page.sheet_state == "visible"]
            pages = {page.title: _rows(page) for page in wanted or shown}
    except UserError:
        raise
    except Exception as error:  # the parsers raise many types on damaged files
        raise UserError(f"cannot be read as an Excel workbook: {error}") from None
    if options.sheet and not wanted:
        raise UserError(
            f"--sheet names {options.sheet!r}, but it has {cells.listing(list(pages))}."
        )
    sizes = {title: sum(len(row) > 1 for row in rows) for title, rows in pages.items() if rows}
    candidates = [
        Candidate(
            title,
            Evidence.FAIR if 10 * size >= max(sizes.values()) else Evidence.WEAK,
            f"--sheet {shlex.quote(title)}",
            f"{len(pages[title]):,} rows",
        )
        for title, size in sizes.items()
    ]
    if (title := choose("several sheets hold a table.", candidates)) is None:
        raise UserError("the workbook is empty.")
    text, width = io.StringIO(), max(map(len, pages[title]))
    limits.check_memory(10 * width * len(pages[title]))
    csv.writer(text, lineterminator="\n").writerows(
        row + [""] * (width - len(row)) for row in pages[title]
    )
    sheet = delimited.read(text.getvalue().encode(), options.header, ",")
    sheet.format = f"Excel, sheet {title!r}"
    return sheet


def _rows(page: Any) -> list[list[str]]:
    page.reset_dimensions()  # some programs write wrong ones
    rows = []
    for values in page.iter_rows(values_only=True):
        if filled := [place for place, value in enumerate(values) if value not in (None, "")]:
            rows.append([_text(value) for value in values[: filled[-1] + 1]])
    return rows


def _text(value: Any) -> str:
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)
