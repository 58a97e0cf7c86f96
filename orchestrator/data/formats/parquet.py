"""Parquet files as a sheet, and columns that hold the images' bytes, as Hugging Face's do."""

import atexit
import json
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.data.choice import Candidate, Evidence, choose
from labelfleet.orchestrator.data.columns import names
from labelfleet.orchestrator.data.parquet_files import ParquetFiles
from labelfleet.orchestrator.data.sheet import SAMPLE_ROWS, Sheet
from labelfleet.workers.errors import UserError

LARGE_BYTES = 256 * 2**20  # decoded; a file past this is not read whole
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF|BM|II\*\0|MM\0\*|.{4}ftyp|.{128}DICM", re.DOTALL
)
_FILES_A_FOLDER = 10_000


def read(files: ParquetFiles, given_id: str | None) -> Sheet:
    if not files.rows:
        return Sheet("Parquet", 0, {})
    has_bytes = any(_is_bytes(field.type) for field in files.schema)
    if files.is_folder or has_bytes or files.decoded_bytes > LARGE_BYTES:
        table, rows = files.head(4 * SAMPLE_ROWS)
        sheet = _sheet(table, files.schema)
        sheet = replace(sheet, files=files, rows=files.rows, held_rows=rows)
    else:
        sheet = _sheet(files.read(files.names), files.schema)
    if name := image_column(sheet, given_id):
        [stored] = sheet.stored_names([name])
        unpack(sheet, name, (table[0] for part in files.parts for table in part.batches([stored])))
    return sheet


def _sheet(table: pa.Table, schema: pa.Schema) -> Sheet:
    sheet = Sheet.of_table("Parquet", table.replace_schema_metadata(schema.metadata))
    with suppress(TypeError, KeyError, ValueError, AttributeError, IndexError):
        for name, kind in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            kind = kind[0] if isinstance(kind, list) else kind.get("feature", kind)
            if isinstance(kind, dict) and kind.get("_type") == "ClassLabel":
                sheet.class_names[name] = list(map(str, kind["names"]))
    return sheet


def _is_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def image_column(sheet: Sheet, given_id: str | None) -> str | None:
    candidates = []
    for name, column in sheet.columns.items():
        if _is_bytes(column.type):
            items = [_content_and_path(item) for item in column[:8].to_pylist()]
            if any(
                _SIGNATURE.match(content or b"") or names.is_image_file(path)
                for content, path in items
            ):
                evidence = Evidence.FAIR if names.is_named(names.IMAGE, name) else Evidence.WEAK
                evidence = Evidence.STRONG if name == given_id else evidence
                candidates.append(Candidate(name, evidence, f"--id {shlex.quote(name)}", "images"))
    return choose("several columns hold images.", candidates)


def _content_and_path(item: dict[str, object] | bytes | None) -> tuple[bytes | None, str]:
    if isinstance(item, dict):
        content = item["bytes"]
        return content if isinstance(content, bytes) else None, str(item.get("path") or "")
    return item, ""


def unpack(sheet: Sheet, name: str, batches: Iterable[cells.Column]) -> None:
    """Writes the images to temporary files, since a Parquet file cannot give one row cheaply."""
    folder, ids, paths = tempfile.mkdtemp(prefix="labelfleet-images-"), [], []
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    items = (item for batch in batches for item in batch.to_pylist())
    try:
        for row, (content, path) in enumerate(map(_content_and_path, items)):
            ids.append(path or str(row + 1))
            if content is not None or not path:
                path = f"{folder}/{row // _FILES_A_FOLDER}/row-{row + 1}"
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with open(path, "wb") as file:
                    file.write(content or b"")
            paths.append(path)
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise UserError(
            f"its images cannot be unpacked to {folder}: {error}. Set TMPDIR to a larger disk."
        ) from None
    sheet.put(name, cells.strings(ids))
    sheet.pictures = name, cells.strings(paths)
