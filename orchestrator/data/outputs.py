"""Checks, before any work, that a file can be written and that nothing is lost by it."""

import csv
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import pyarrow as pa

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data.formats.text_files import lines_of
from labelfleet.workers.errors import UserError

_HEAD_BYTES = 2**20
_HEAD_ROWS = 200


def check_file(
    out: storage.Location,
    flag: str,
    suffixes: Sequence[str],
    overwrite: bool,
    is_earlier: Callable[[storage.Location], bool],
    what: str,
) -> None:
    """A file is replaced only if `is_earlier` finds it to be `what`, or on `overwrite`."""
    if storage.is_folder(out):
        raise UserError(f"{flag} {out} is a folder. Name a file in it, ending in {suffixes[0]}.")
    if os.path.splitext(out)[1].lower() not in suffixes:
        raise UserError(f"{flag} {out} must end in one of {', '.join(suffixes)}.")
    if not storage.is_uri(out):
        folder = storage.parent(out)
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
            raise UserError(f"{flag} {out} cannot be written: {folder} is not a writable folder.")
    if not overwrite and storage.info(out).size and not is_earlier(out):
        raise UserError(
            f"{flag} {out} exists and does not look like {what}, so it would be lost. "
            "Choose another name, or pass --overwrite."
        )


def head_of(location: storage.Location) -> bytes:
    with storage.open_input(location) as file:
        return bytes(file.read(_HEAD_BYTES))


def first_rows(location: storage.Location) -> list[dict[str, Any]]:
    """Of a CSV, Parquet or JSON Lines file; none if it cannot be read."""
    suffix = os.path.splitext(location)[1].lower()
    with suppress(pa.ArrowException, OSError, ValueError, TypeError, csv.Error, StopIteration):
        if suffix == ".parquet":
            from pyarrow import parquet

            with storage.open_input(location) as file:
                return list(next(parquet.ParquetFile(file).iter_batches(_HEAD_ROWS)).to_pylist())
        head = head_of(location)
        lines = lines_of(head if len(head) < _HEAD_BYTES else head[: head.rfind(b"\n")])
        rows = map(json.loads, lines) if suffix == ".jsonl" else csv.DictReader(lines)
        return [dict(row) for row in islice(rows, _HEAD_ROWS)]
    return []


def has_columns(location: storage.Location, names: Sequence[str]) -> bool:
    if rows := first_rows(location):
        return list(rows[0]) == list(names)
    if os.fspath(location).lower().endswith(".parquet"):
        from pyarrow import parquet

        with suppress(pa.ArrowException, OSError), storage.open_input(location) as file:
            return bool(parquet.read_schema(file).names == list(names))
    return head_of(location).strip() == ",".join(names).encode()
