"""Tables in memory: pandas and Polars DataFrames, Arrow tables, lists of dicts and arrays."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.data.formats import parquet
from labelfleet.orchestrator.data.formats.records import from_records
from labelfleet.orchestrator.data.sheet import Sheet
from labelfleet.workers.errors import UserError

SOURCE = "the table"  # in place of a file's name
_FORMAT = "in memory"


def has_names(table: Any) -> bool:
    return hasattr(table, "columns") or hasattr(table, "__arrow_c_stream__") or _is_rows(table)


def _is_rows(table: Any) -> bool:
    return isinstance(table, Sequence) and len(table) > 0 and isinstance(table[0], Mapping)


def read_table(table: Any, given_id: str | None) -> Sheet:
    sheet = _read_columns(table)
    sheet.base = os.getcwd()
    if name := parquet.image_column(sheet, given_id):
        column = sheet.column(name)
        parquet.unpack(sheet, name, (column[row : row + 64] for row in range(0, sheet.rows, 64)))
    return sheet


def _read_columns(table: Any) -> Sheet:
    if _is_rows(table):
        return from_records(_FORMAT, list(table))
    if hasattr(table, "iloc") and hasattr(table, "columns"):
        return _read_pandas(table)
    if hasattr(table, "__arrow_c_stream__") and not hasattr(table, "dtype"):
        return Sheet.of_table(_FORMAT, pa.RecordBatchReader.from_stream(table).read_all())
    raise UserError(
        f"a {type(table).__name__} has no named columns. Give a file's path, a pandas or Polars "
        "DataFrame, an Arrow table or a list of dicts."
    )


def _read_pandas(frame: Any) -> Sheet:
    """An index counts as columns where it has a name or holds text, as `to_csv` would write it."""
    index = frame.index
    is_named = any(index.names) and not set(index.names) & set(frame.columns)
    own = frame.shape[1]
    if is_named or (index.inferred_type == "string" and "index" not in frame.columns):
        frame = frame.reset_index()
    columns = [_from_series(series) for _, series in frame.items()]
    sheet = Sheet.of_table(_FORMAT, pa.table(columns, names=[str(name) for name in frame.columns]))
    sheet.index = sheet.names[: frame.shape[1] - own]
    return sheet


def _from_series(series: Any) -> cells.Column:
    if hasattr(series, "sparse"):
        series = series.sparse.to_dense()
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # paths, or numbers and text together
        return pa.array(series.astype("string"), from_pandas=True)


def read_array(array: Any, kept: dict[str, Any], names: list[str]) -> Sheet:
    """Columns are the run's features `names`, by position."""
    array = array if sparse.issparse(array) else np.asarray(array)
    if array.ndim != 2 or array.shape[1] != len(names):
        raise UserError(f"its shape is {array.shape}, but the run needs (rows, {len(names)}).")
    if sparse.issparse(array) or (kept.get("sparse", True) and array.dtype.kind in "biuf"):
        sheet = Sheet(_FORMAT, array.shape[0], {}, sparse.csr_array(array, dtype=float, copy=True))
        sheet.matrix_numbers = range(*kept["numbers"]) if "numbers" in kept else None
        sheet.matrix_names = {name: index for index, name in enumerate(kept.get("names", []))}
        return sheet
    if array.dtype.kind in "iuf":
        columns = [cells.from_numpy(column) for column in array.T]
    else:
        columns = [
            cells.strings("" if value is None or value != value else str(value) for value in column)
            for column in array.T
        ]
    return Sheet.of(_FORMAT, names, columns)
