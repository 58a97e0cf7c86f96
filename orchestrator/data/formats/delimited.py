"""CSV, TSV and their headerless kin. Every cell stays text."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.data.columns import names
from labelfleet.orchestrator.data.sheet import Sheet
from labelfleet.workers.errors import UserError

_SAMPLE_ROWS = 50
_FORMATS = {",": "CSV", "\t": "TSV", ";": "CSV with ';'", "|": "CSV with '|'", " ": "text"}
_KNOWN_NAME = "|".join([names.IMAGE, names.ID, names.LABEL_LIST, names.ONE_LABEL])
_TOTAL = r"((grand )?totals?|sum):?"
_ONE_HEADER = "The column names must be on the first line, with no title or second header."

csv.field_size_limit(max(csv.field_size_limit(), 2**30))  # a row may have thousands of labels


def read(text: str, header: str | None = None) -> Sheet:
    if text.startswith("```"):
        raise UserError("line 1 is a Markdown code fence (```). Remove the fences.")
    if comments := re.match(r"(# [^\t,;|\n]*\n)+", text):  # blank lines keep the line numbers
        text = "\n" * comments[0].count("\n") + text[comments.end() :]
    if hint := re.match(r'"?sep=([,;|\t])"?\n', text):  # Excel's way to name the delimiter
        delimiter, text = hint[1], text[hint.end() - 1 :]
    else:
        delimiter = _find_delimiter(text)
    sample = [row for _, row in islice(_rows(text, delimiter, strict=False), _SAMPLE_ROWS)]
    if not sample:
        raise UserError("the file has only separators, and no data.")
    has_header = _is_header(sample) if header is None else header == "yes"
    if has_header:
        titles = [cells.clean_name(title) for title in sample[0]]
    elif _is_id_and_labels(sample, delimiter):
        titles = ["id", "labels"]
    else:
        titles = [str(number + 1) for number in range(len(sample[0]))]

    columns = split_columns(text, delimiter, len(titles))
    if columns is None:
        columns = _split_uneven(text, delimiter, titles, has_header)
    columns = _without_empty_rows(columns)
    if "'" in text:
        columns = [cells.undo_safe_cells(column) for column in columns]
    if has_header:
        titles = [column[0].as_py().strip() for column in columns]
        titles, columns = _named(titles, [column[1:] for column in columns])
    return Sheet.of(_FORMATS[delimiter] + ("" if has_header else ", no header"), titles, columns)


def read_pairs(text: str) -> list[tuple[str, str]]:
    """Each row's first two cells. In a file of two columns, the second may hold the delimiter."""
    delimiter = _find_delimiter(text)
    rows = [row for _, row in _rows(text, delimiter, strict=False) if len(row) > 1]
    if rows and len(rows[0]) == 2:
        glue = ", " if delimiter == "," else delimiter
        return [(row[0], glue.join(filter(None, row[1:]))) for row in rows]
    return [(row[0], row[1]) for row in rows]


def split_columns(text: str, delimiter: str, width: int) -> list[cells.Column] | None:
    """The quick way, for rows that all have `width` cells and plain quoting; else None."""
    if text.count('"') % 2 or f'{delimiter} "' in text:
        return None
    titles = [str(number) for number in range(width)]
    with suppress(pa.ArrowInvalid):
        table = arrow_csv.read_csv(
            pa.BufferReader(text.encode()),
            arrow_csv.ReadOptions(column_names=titles, block_size=1 << 26),
            arrow_csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(titles, pa.large_string())),
        )
        return list(table.columns)
    return None


def _lines(text: str) -> Iterator[str]:
    return (line[0] for line in re.finditer(r"[^\n]*\n|[^\n]+", text))


def _rows(text: str, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, each with the line that it starts on."""
    lines = io.StringIO(text) if strict else _lines(text)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for row in reader:
            if "".join(row).strip():
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f'line {line} has a quote (") that does not close at the end of its cell ({error}). '
            "Close it, or double it."
        ) from None


def _find_delimiter(text: str) -> str:
    """A tab, or else the first mark in the file that cuts every row into as many cells."""
    lines = list(islice((line for line in _lines(text) if line.strip()), _SAMPLE_ROWS))
    head = re.sub(r'"[^"]*"', "", "".join(lines))
    first = next((line for line in head.split("\n") if re.search(r"[\t,;|]", line)), "")
    if "\t" in first:
        return "\t"
    marks = sorted((mark for mark in ",;|" if mark in first), key=first.index)
    for mark in marks:
        if len({len(row) for _, row in islice(_rows(text, mark, False), _SAMPLE_ROWS)}) == 1:
            return mark
    if marks:
        return marks[0]
    spaced = " " in head and all(names.is_image_file(line.split()[0]) for line in lines)
    return " " if spaced else ","


def _is_number(text: str) -> bool:
    return re.fullmatch(r"\s*[+-]?[0-9]*[.,]?[0-9]+([eE][+-]?[0-9]+)?\s*", text) is not None


def _is_header(sample: list[list[str]]) -> bool:
    first, rest = [cell.strip() for cell in sample[0]], sample[1:]
    if any(names.is_image_file(cell) for cell in first):
        return False
    if any(names.is_named(_KNOWN_NAME, cell) for cell in first[:1]) or not first[0]:
        return True
    if all(_is_number(cell) for cell in first):
        return len(first) > 2 and first == [str(n) for n in range(len(first))]  # pandas' default
    for index, cell in enumerate(first):
        below = [row[index] for row in rest if len(row) > index and row[index].strip()]
        if cell and below and all(map(_is_number, below)) and not _is_number(cell):
            return True
    if rest and names.is_image_file(rest[0][0].strip()):
        return True
    if any(names.is_named(f"{names.LABEL_LIST}|{names.ID}|{names.IMAGE}", c) for c in first[1:]):
        return True
    if len(first) == 1 and all(len(row) == 1 for row in rest):
        return False
    if rest and all(re.search("[0-9]", row[0]) for row in sample):
        return False
    if len(first) == 2 and (re.search("[0-9]{2}", first[0]) or re.search("[;|]", first[1])):
        return False
    # A header's names do not come back as labels.
    later = {label.strip() for row in rest for cell in row[1:] for label in re.split("[;,|]", cell)}
    own = {label.strip() for cell in first[1:] for label in re.split("[;,|]", cell)} - {""}
    return not own or not own <= later or any(names.is_named(_KNOWN_NAME, c) for c in first)


def _is_id_and_labels(sample: list[list[str]], delimiter: str) -> bool:
    widths = {len(row) for row in sample}
    if widths == {1}:
        return False
    if max(widths) == 2:
        return True
    if len(widths) > 1:
        return not any("." in cell and _is_number(cell) for row in sample for cell in row)
    return delimiter in "\t " and not any(map(_is_number, sample[0][1:]))


def _split_uneven(
    text: str, delimiter: str, titles: list[str], has_header: bool
) -> list[cells.Column]:
    """Rows of several lengths are sound where an id is followed by any number of labels."""
    width = len(titles)
    named = len(list(filter(None, titles)))
    ends_in_list = named == 2 and names.is_named(names.LABEL_LIST, titles[1])
    glue = "\t" if delimiter == " " else delimiter
    rows: list[list[str]] = []
    for line, row in _rows(text, delimiter, strict=True):
        if ends_in_list:
            row = [row[0], glue.join(filter(None, row[1:]))]
        elif len(row) < named or any(cell.strip() for cell in row[width:]):
            advice = f"Put quotes around a cell that contains {delimiter!r}, and fill short rows."
            raise UserError(
                f"line {line} has {len(row)} cells, but the first line has {width}. "
                + (_ONE_HEADER if has_header and len(rows) < 6 and len(row) > width else advice)
            )
        rows.append(row[:width] + [""] * (width - len(row)))
    return [cells.strings(row[index] for row in rows) for index in range(len(rows[0]))]


def _without_empty_rows(columns: list[cells.Column]) -> list[cells.Column]:
    filled = np.zeros(len(columns[0]), bool)
    for column in columns:
        filled |= cells.to_numpy(pc.binary_length(pc.utf8_trim_whitespace(column))) > 0
        if filled.all():
            return columns
    kept = cells.from_numpy(np.flatnonzero(filled))
    return [column.take(kept) for column in columns]


def _named(titles: list[str], columns: list[cells.Column]) -> tuple[list[str], list[cells.Column]]:
    """Drops the empty columns that spreadsheets add, and refuses a header that is not one."""
    kept = []
    for index, (title, column) in enumerate(zip(titles, columns, strict=True)):
        if not title and not cells.matches(column, r"\S").any():
            continue
        if not title and index > 0:
            raise UserError(f"column {index + 1} has values but no name. {_ONE_HEADER}")
        kept.append((title or "Unnamed: 0", column))  # pandas and R write row names so
    titles, columns = [title for title, _ in kept], [column for _, column in kept]

    top = [column[0].as_py().strip() for column in columns if len(column)]
    if sum(names.is_named(_KNOWN_NAME, cell) for cell in top) > 1 and not any(
        names.is_named(f"{names.IMAGE}|{names.ID}", title) for title in titles
    ):
        raise UserError(f"data row 1 holds column names ({cells.listing(top)}). {_ONE_HEADER}")
    if len(top) > 1 and all(re.fullmatch(r"[-:\s]*|[(\[][^'\"]*[)\]]", cell) for cell in top):
        raise UserError("data row 1 holds units or dashes, not data. Remove that row.")
    if len(top) > 2 and re.fullmatch(_TOTAL, columns[0][-1].as_py().strip(), re.IGNORECASE):
        raise UserError(f"data row {len(columns[0])}, the last, holds totals. Remove that row.")
    repeats = np.ones(len(columns[0]), bool)
    for title, column in kept[:3]:
        repeats &= cells.to_numpy(pc.equal(column, cells.strings([title])[0]))
    if repeats.any() and not _is_number(titles[0]):
        raise UserError(
            f"data row {repeats.argmax() + 1} repeats the header, as when files are joined. "
            "Remove that row."
        )
    return titles, columns
