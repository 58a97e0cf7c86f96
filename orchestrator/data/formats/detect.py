"""Opens a data file with the reader of its format."""

import gzip
import os
import zlib

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data.columns.names import is_image_file
from labelfleet.orchestrator.data.formats import arff, delimited, libsvm, records
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.parquet_files import ParquetFiles, parquet_files_in
from labelfleet.orchestrator.data.sheet import SAMPLE_ROWS, Sheet
from labelfleet.workers.errors import UserError

LARGE_BYTES = 256 * 2**20  # decoded; a Parquet file past this is not read whole
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".zip", ".npy", ".npz", ".mat", ".pkl", ".h5", ".xml")


def suffix_of(source: str) -> str:
    return os.path.splitext(source.lower().removesuffix(".gz"))[1]


def read_sheet(source: str, options: DataOptions) -> Sheet:
    """Messages leave out the file's name, which the caller adds."""
    if storage.is_folder(source):
        if inside := parquet_files_in(source, storage.list_files(source, recursive=True)):
            return _read_parquet(ParquetFiles.open(source, inside))
        raise UserError("this is a folder. Give the label file, and the folder with --images.")
    suffix = suffix_of(source)
    if suffix in _OTHER_FORMATS or is_image_file(source):
        raise UserError(
            f"{suffix} is not a format of data files. Use CSV, TSV, Parquet, JSON Lines, COCO, "
            "ARFF or libsvm."
        )
    if suffix in (".parquet", ".pq"):
        _require_file(source)
        return _read_parquet(ParquetFiles.open(source))
    text = read_text(source)
    if suffix == ".arff":
        return arff.read(text, source, options)
    if suffix in (".jsonl", ".ndjson"):
        return records.read_lines(text)
    if suffix == ".json":
        return records.read_document(text)
    if libsvm.recognises(text):
        return libsvm.read(text)
    return delimited.read(text, options.header)


def read_text(source: str) -> str:
    """UTF-8 text with `\\n` between lines."""
    _require_file(source)
    try:
        data = storage.read_bytes(source)
        if source.lower().endswith(".gz"):
            data = gzip.decompress(data)
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot be read: {error}") from None
    if not text or text.isspace():
        raise UserError("the file is empty.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_parquet(files: ParquetFiles) -> Sheet:
    if not files.rows:
        return Sheet("Parquet", 0, {})
    if not files.is_folder and files.decoded_bytes <= LARGE_BYTES:
        return Sheet.of_table("Parquet", files.read(files.names))
    sheet = Sheet.of_table("Parquet", files.head(4 * SAMPLE_ROWS))
    sheet.files, sheet.rows = files, files.rows
    return sheet


def _require_file(source: str) -> None:
    if not storage.is_file(source):
        raise UserError("no such file. Check the path.")
