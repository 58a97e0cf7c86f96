"""Predictions as CSV, Parquet, JSON Lines or an ImageCLEF submission, a block at a time."""

import csv
import hashlib
import io
import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.data.cells import safe_cell
from labelfleet.orchestrator.data.columns.names import PROBABILITY_SUFFIX, is_image_file
from labelfleet.orchestrator.data.formats import delimited
from labelfleet.orchestrator.data.formats.text_files import read_text, suffix_of
from labelfleet.orchestrator.data.outputs import check_file, first_rows
from labelfleet.orchestrator.data.predictions import Predictions
from labelfleet.orchestrator.data.sheet import naming
from labelfleet.workers.errors import UserError

__all__ = ["check_output", "read_label_names", "safe_cell", "write_predictions"]

_SUFFIXES = (".csv", ".parquet", ".jsonl")
_IMAGECLEF_SUFFIXES = (".txt", ".tsv", ".csv")


def check_output(
    out: storage.Location | None, imageclef: bool = False, overwrite: bool = False
) -> None:
    """Refuses, before any work, a file that could not be written, or that is not predictions."""
    if out is not None and imageclef:
        what = "an earlier submission"
        check_file(out, "--out", _IMAGECLEF_SUFFIXES, overwrite, _is_noted_submission, what)
    elif out is not None:
        check_file(out, "--out", _SUFFIXES, overwrite, _is_predictions, "a file of predictions")


def _is_predictions(out: storage.Location) -> bool:
    """By its columns, and by a probability for each label, which a person's edits would lack."""
    rows = first_rows(out)
    titles = list(rows[0]) if rows else []
    pairs = list(zip(titles[1::2], titles[2::2], strict=False))
    is_tags = pairs == [("labels", "scores")]
    are_scores = all(str(score).rstrip("_").endswith(PROBABILITY_SUFFIX) for _, score in pairs)
    if titles[:1] != ["id"] or not pairs or len(titles) % 2 == 0 or not (is_tags or are_scores):
        return False

    def listed(cell: Any) -> list[Any]:
        if isinstance(cell, list) or cell in (None, ""):
            return cell or []
        if is_tags and str(cell).startswith('["'):
            return list(json.loads(cell))
        return str(cell).split(";") if is_tags else [cell]

    try:
        scores = [[float(x) for x in listed(row[score])] for row in rows for _, score in pairs]
        counts = [len(listed(row[label])) for row in rows for label, _ in pairs]
    except (ValueError, TypeError, KeyError):
        return False
    return counts == list(map(len, scores)) and all(0 <= x <= 1 for row in scores for x in row)


def _note_of(out: storage.Location) -> str:
    """A submission has the very form of a label file, so a hidden file keeps its digest."""
    return storage.join(storage.parent(out), f".{os.path.basename(out)}.labelfleet")


def _digest(out: storage.Location) -> bytes:
    return hashlib.sha256(storage.read_bytes(out)).hexdigest().encode()


def _is_noted_submission(out: storage.Location) -> bool:
    return storage.is_file(_note_of(out)) and storage.read_bytes(_note_of(out)) == _digest(out)


def write_predictions(
    blocks: Iterable[Predictions],
    out: storage.Location | None,
    *,
    imageclef: bool = False,
    names: dict[str, str] | None = None,
) -> int:
    """Writes rows in order, to stdout if `out` is None, and returns their number.

    `names` replace label ids, except in an ImageCLEF submission, which needs the ids.
    """
    check_output(out, imageclef, overwrite=True)
    rows = 0

    def prepared() -> Iterator[Predictions]:
        nonlocal rows
        for block in blocks:
            rows += len(block)
            if names and not imageclef:
                labels = [[names.get(label, label) for label in row] for row in block.labels]
                block = replace(block, labels=labels)
            yield block

    suffix = ".csv" if out is None else _suffix(out)
    to_text: Callable[[Iterable[Predictions]], Iterator[str]]
    to_text = _imageclef_text if imageclef else _jsonl_text if suffix == ".jsonl" else _csv_text
    if out is None:
        sys.stdout.writelines(to_text(prepared()))
        return rows
    with storage.open_output(out) as file:
        if suffix == ".parquet":
            _write_parquet(prepared(), file)
        else:
            for text in to_text(prepared()):
                file.write(text.encode(errors="surrogateescape"))
    if imageclef:
        storage.write_bytes(_note_of(out), _digest(out))
    return rows


def read_label_names(source: storage.Location) -> dict[str, str]:
    """Readable names by label id, from a file's first two columns, or from a JSON object.

    A name that several ids share gets the id after it, so that labels stay distinct.
    """
    source = os.fspath(source)
    with naming(source):
        # A header, if there is one, only names an id that no run has.
        text = read_text(source)
        pairs = (
            _json_pairs(text)
            if suffix_of(source) == ".json"
            else delimited.read_pairs(text.encode())
        )
        found: dict[str, str] = {}
        for label, name in pairs:
            if name := cells.clean_name(name):
                found.setdefault(cells.category_name(label.strip()), name)
        if not found:
            raise UserError("a file of label names needs two columns: the id, then the name.")
    uses = Counter(found.values())
    return {key: name if uses[name] == 1 else f"{name} ({key})" for key, name in found.items()}


def read_new_labels(source: storage.Location) -> list[str]:
    """One name a line."""
    with naming(os.fspath(source)):
        lines = read_text(os.fspath(source)).splitlines()
    return list(dict.fromkeys(filter(None, map(cells.clean_name, lines))))


def _json_pairs(text: str) -> list[tuple[str, str]]:
    try:
        return [(label, str(name)) for label, name in json.loads(text).items()]
    except (ValueError, AttributeError):
        raise UserError('label names in JSON must be one object: {"id": "name"}.') from None


def _suffix(out: storage.Location) -> str:
    return os.path.splitext(out)[1].lower()


def _csv_text(blocks: Iterable[Predictions]) -> Iterator[str]:
    for number, block in enumerate(blocks):
        columns, text = block.columns(), io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        if number == 0:
            writer.writerow(map(safe_cell, columns))
        writer.writerows(map(_csv_cell, row) for row in zip(*columns.values(), strict=True))
        yield text.getvalue()


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], str):
        joined = ";".join(value)
        if joined.count(";") >= len(value) or joined.startswith(("[", "(", "{", "set(")):
            return json.dumps(value, ensure_ascii=False).replace(";", "\\u003b")
        return safe_cell(joined)
    if isinstance(value, list):
        return ";".join(map(str, value))
    return safe_cell(value) if isinstance(value, str) else value


def _jsonl_text(blocks: Iterable[Predictions]) -> Iterator[str]:
    for columns in map(Predictions.columns, blocks):
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        yield "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _imageclef_text(blocks: Iterable[Predictions]) -> Iterator[str]:
    """Lines of `id<TAB>C1;C2`, the id being the file's name without its extension."""
    seen: set[str] = set()
    for block in blocks:
        if block.targets is not None:
            raise UserError("--imageclef needs a run that predicts tags; this one has targets.")
        lines = []
        for typed, labels in zip(block.ids, block.labels, strict=True):
            name = os.path.splitext(os.path.basename(typed))[0] if is_image_file(typed) else typed
            if name in seen:
                raise UserError(f"An ImageCLEF submission has each id once, but {name!r} repeats.")
            seen.add(name)
            for text in (name, *labels):
                if any(mark in text for mark in "\t\n;"):
                    raise UserError(f"An ImageCLEF submission cannot hold {text!r}. Write CSV.")
            lines.append(f"{safe_cell(name)}\t{safe_cell(';'.join(labels))}\n")
        yield "".join(lines)


def _write_parquet(blocks: Iterable[Predictions], file: pa.NativeFile) -> None:
    from pyarrow import parquet

    writer = None
    try:
        for block in blocks:
            columns = block.columns()
            if writer is None:
                pair = [pa.string(), pa.float64()]
                types = pair * len(block.targets) if block.targets else map(pa.list_, pair)
                schema = pa.schema(zip(columns, [pa.string(), *types], strict=True))
                writer = parquet.ParquetWriter(file, schema)
            writer.write_table(pa.table(columns, schema=writer.schema))
    finally:
        if writer is not None:
            writer.close()
