"""CSV, TSV and their headerless kin. Every cell stays text."""

import csv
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
from labelfleet.orchestrator.data.formats.text_files import Malformed, lines_of
from labelfleet.orchestrator.data.sheet import Sheet
from labelfleet.orchestrator.data.splits import part_named
from labelfleet.workers.errors import UserError

_SAMPLE_ROWS = 50
_FORMATS = {",": "CSV", "\t": "TSV", ";": "CSV with ';'", "|": "CSV with '|'", " ": "text"}
_KNOWN_NAME = "|".join([names.IMAGE, names.ID, names.LABEL_LIST, names.ONE_LABEL])
_TOTAL = r"((grand )?totals?|sum):?"
_ONE_HEADER = "The column names must be on the first line, with no title or second header."

csv.field_size_limit(max(csv.field_size_limit(), 2**30))  # a row may have thousands of labels


def read(data: bytes, header: str | None = None, delimiter: str | None = None) -> Sheet:
    if data.startswith(b"```"):
        raise UserError("line 1 is a Markdown code fence (```). Remove the fences.")
    if comments := re.match(rb"(# [^\t,;|\n]*\n)+", data):
        data = _without_lines(data, comments[0].count(b"\n"))
    if hint := re.match(rb'"?sep=([,;|\t])"?\n', data):  # Excel's way to name the delimiter
        delimiter, data = hint[1].decode(), _without_lines(data, 1)
    delimiter = delimiter or _find_delimiter(data)
    if delimiter == " ":
        data = _single_spaced(data)
    numbered = list(islice(_rows(data, delimiter, strict=False), _SAMPLE_ROWS))
    if not numbered:
        raise UserError("the file has only separators, and no data.")
    if header != "no" and (above := _title_rows([row for _, row in numbered])):
        data, numbered = _without_lines(data, numbered[above][0] - 1), numbered[above:]
    sample = [row for _, row in numbered]
    has_header = _is_header(sample) if header is None else header == "yes"
    if has_header and _lacks_first_title(sample):
        start = re.compile(rb"\n*").match(data).end()  # type: ignore[union-attr]
        data, sample[0] = data[:start] + delimiter.encode() + data[start:], ["", *sample[0]]
    titles = list(map(cells.clean_name, sample[0])) if has_header else _titles(sample, delimiter)

    columns = split_columns(data, delimiter, len(titles))
    if columns is None:
        columns = _split_uneven(data, delimiter, titles, has_header)
    columns = _without_empty_rows(columns)
    if b"'" in data:
        columns = [cells.undo_safe_cells(column) for column in columns]
    if has_header:
        titles = [column[0].as_py().strip() for column in columns]
        titles, columns = _named(titles, [column[1:] for column in columns])
    return Sheet.of(_FORMATS[delimiter] + ("" if has_header else ", no header"), titles, columns)


def _without_lines(data: bytes, count: int) -> bytes:
    """Blank lines take the place of the first ones, which keeps the line numbers."""
    return b"\n" * count + data.split(b"\n", count)[-1]


def _single_spaced(data: bytes) -> bytes:
    for padded, plain in ((b"  ", b" "), (b" \n", b"\n"), (b"\n ", b"\n")):
        while padded in data:
            data = data.replace(padded, plain)
    return data.strip(b" ")


def _title_rows(sample: list[list[str]]) -> int:
    """The rows of one cell above a header: a title, or CelebA's count of the rows."""
    filled = [[cell.strip() for cell in row if cell.strip()] for row in sample]
    above = next((number for number, row in enumerate(filled[:6]) if len(row) > 1), 0)
    if not above or any(_is_file_or_title(row[0]) for row in filled[:above]):
        return 0
    is_count = filled[0][0].isdecimal() and _lacks_first_title(sample[above:])
    return above if is_count or any(names.is_named(_KNOWN_NAME, c) for c in filled[above]) else 0


def _is_file_or_title(cell: str) -> bool:
    return names.is_image_file(cell) or names.is_named(_KNOWN_NAME, cell)


def _lacks_first_title(sample: list[list[str]]) -> bool:
    """CelebA's header, like R's, has no name for the column of ids."""
    first, *rest = sample
    return (
        len(first) > 1
        and {len(row) for row in rest} == {len(first) + 1}
        and not _is_file_or_title(first[0].strip())
        and all(_is_number(row[-1]) and _is_number(row[1]) for row in rest)
        and len({row[0] for row in rest}) == len(rest)
    )


def read_pairs(data: bytes) -> list[tuple[str, str]]:
    """Each row's first two cells. In a file of two columns, the second may hold the delimiter."""
    delimiter = _find_delimiter(data)
    rows = [row for _, row in _rows(data, delimiter, strict=False) if len(row) > 1]
    if rows and len(rows[0]) == 2:
        glue = ", " if delimiter == "," else delimiter
        return [(row[0], glue.join(filter(None, row[1:]))) for row in rows]
    return [(row[0], row[1]) for row in rows]


def split_columns(data: bytes, delimiter: str, width: int) -> list[cells.Column] | None:
    """The quick way, for rows that all have `width` cells and plain quoting; else None."""
    has_quotes = b'"' in data
    if has_quotes and (data.count(b'"') % 2 or f'{delimiter} "'.encode() in data):
        return None
    titles = [str(number) for number in range(width)]
    kind = pa.string() if len(data) < 2**31 else pa.large_string()
    with suppress(pa.ArrowInvalid):
        table = arrow_csv.read_csv(
            pa.BufferReader(data),
            arrow_csv.ReadOptions(
                column_names=titles, block_size=min(2**20 + width * 2**15, 2**26)
            ),
            arrow_csv.ParseOptions(delimiter=delimiter, newlines_in_values=has_quotes),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(titles, kind), check_utf8=False),
        )
        return list(table.columns)
    return None


def _rows(data: bytes, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, each with the line that it starts on."""
    reader = csv.reader(lines_of(data), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for row in reader:
            if "".join(row).strip():
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise Malformed(
            f'line {line} has a quote (") that does not close at the end of its cell ({error}). '
            "Close it, or double it."
        ) from None


def _find_delimiter(data: bytes) -> str:
    """A tab, or else the first mark in the file that cuts every row into as many cells."""
    lines = list(islice(filter(str.strip, lines_of(data)), _SAMPLE_ROWS))
    head = re.sub(r'"[^"]*"', "", "".join(lines))
    first = next((line for line in head.split("\n") if re.search(r"[\t,;|]", line)), "")
    if "\t" in first:
        return "\t"
    marks = sorted((mark for mark in ",;|" if mark in first), key=first.index)
    for mark in marks:
        if len({len(row) for _, row in islice(_rows(data, mark, False), _SAMPLE_ROWS)}) == 1:
            return mark
    if marks:
        return marks[0]
    rows = [line.split() for line in lines[2:] or lines[-1:]]  # below a count and a header
    are_files = all(names.is_image_file(row[0]) for row in rows)
    are_numbers = all(len(row) > 2 and all(map(_is_number, row[1:])) for row in rows)
    is_spaced = any(len(line.split()) > 1 for line in lines)
    return " " if is_spaced and (are_files or are_numbers) else ","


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


def _titles(sample: list[list[str]], delimiter: str) -> list[str]:
    """Of a file without a header. AutoML's has a split before each image."""
    widths = {len(row) for row in sample}
    has_split = min(widths) > 1 and all(not r[0] or part_named(r[0]) is not None for r in sample)
    if has_split and not all(map(_is_number, sample[0][2:] or ["a"])):
        return ["split", "id", "labels"]
    if len(widths) > 1:
        is_listed = not any("." in cell and _is_number(cell) for row in sample for cell in row)
    else:
        is_listed = widths != {1} and delimiter in "\t " and not any(map(_is_number, sample[0][1:]))
    if is_listed or max(widths) == 2:
        return ["id", "labels"]
    return [str(number + 1) for number in range(len(sample[0]))]


def _split_uneven(
    data: bytes, delimiter: str, titles: list[str], has_header: bool
) -> list[cells.Column]:
    """Rows of several lengths are sound where an id is followed by any number of labels."""
    named = len(list(filter(None, titles)))
    ends_in_list = named > 1 and names.is_named(names.LABEL_LIST, titles[named - 1])
    ends_in_list &= named == 2 or not has_header
    width, glue = named if ends_in_list else len(titles), "\t" if delimiter == " " else delimiter

    def evened() -> Iterator[list[str]]:
        for number, (line, row) in enumerate(_rows(data, delimiter, strict=True)):
            if ends_in_list:
                row = [*row[: width - 1], glue.join(filter(None, row[width - 1 :]))]
            elif len(row) < named or any(cell.strip() for cell in row[width:]):
                fix = f"Put quotes around a cell that contains {delimiter!r}, and fill short rows."
                if number < 6 and len(row) > width:
                    fix = f"{_ONE_HEADER} {fix}" if has_header else fix
                raise Malformed(
                    f"line {line} has {len(row)} cells, but the first line has {width}. {fix}"
                )
            yield row[:width] + [""] * (width - len(row))

    blocks = [
        [cells.strings(column) for column in zip(*block, strict=True)]
        for block in cells.blocks_of(evened(), 2**18 // width + 1)
    ]
    return [pa.chunked_array(chunks) for chunks in zip(*blocks, strict=True)]


def _without_empty_rows(columns: list[cells.Column]) -> list[cells.Column]:
    filled = np.zeros(len(columns[0]), bool)
    for column in columns:
        filled |= cells.to_numpy(pc.binary_length(cells.as_text(column))) > 0
        if filled.all():
            return columns
    return [cells.take(column, np.flatnonzero(filled)) for column in columns]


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
        if repeats.any():
            repeats &= cells.to_numpy(pc.equal(column, cells.strings([title]).cast(column.type)[0]))
    if repeats.any() and not _is_number(titles[0]):
        raise UserError(
            f"data row {repeats.argmax() + 1} repeats the header, as when files are joined. "
            "Remove that row."
        )
    return titles, columns
