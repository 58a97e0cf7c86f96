"""From a numeric table's columns to features, as `TableEncoder` computes them."""

import numpy as np
import pyarrow as pa
from scipy import sparse

from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.features.tables.encoder import TableEncoder
from labelfleet.orchestrator.workflows.export.graph import Value, concatenate
from labelfleet.orchestrator.workflows.row_encoding import (
    number_parts,
    number_scales,
    other_columns,
)
from labelfleet.workers.errors import UserError
from labelfleet.workers.tables.numbers import LARGEST, NumberScales

# float32 keeps seven digits, and a column so many deviations from zero would keep under four.
FARTHEST_IN_FLOAT32 = 1000


def check_numeric(encoder: TableEncoder) -> None:
    if others := other_columns(encoder):
        raise UserError(
            "Only tables of numbers can be exported, and this run reads categories, dates or text "
            f"in {cells.listing(others)}. Use `labelfleet serve`."
        )


def input_type(encoder: TableEncoder) -> np.dtype:
    scales = number_scales(encoder)
    is_far = (abs(scales.origin) * scales.factor > FARTHEST_IN_FLOAT32).any()
    return np.dtype(np.float64 if is_far else encoder.dtype)


def table_features(rows: Value, encoder: TableEncoder) -> Value:
    """float64, from (batch, columns) with NaN for a blank."""
    rows = rows.cast(np.float64)
    blank = rows.apply("IsNaN")
    if encoder.names is None:
        values, gaps = rows.like(0).where(blank, rows), encoder.gaps
    else:  # the parts are the columns in their order, and then the blanks
        numbers = number_parts(encoder)
        fills = rows.like([part.fill for part in numbers])
        values = fills.where(blank, standardized(rows, number_scales(encoder)))
        gaps = [encoder.names.index(part.name) for part in encoder.parts[len(numbers) :]]
    return concatenate([values, blank.cast(np.float64).columns(gaps)]) if gaps else values


def standardized(values: Value, scales: NumberScales) -> Value:
    """As `NumberScales.transform`."""
    values, heavy = values - scales.origin, scales.knee != 0
    if heavy.any():
        ratios = (values / np.where(heavy, scales.knee, 1)).clip(-LARGEST, LARGEST)
        values = ratios.cast(np.float32).apply("Asinh").cast(np.float64).where(heavy, values)
    return ((values - scales.mean) * scales.factor).clip(-scales.limit, scales.limit)


def example_rows(encoder: TableEncoder, count: int) -> np.ndarray:
    """Made-up rows in about the training rows' range, since a run keeps none of those."""
    random = np.random.default_rng(0)
    rows = (random.random((count, encoder.width)) < 0.1).astype(np.float64)
    for column, part in enumerate(number_parts(encoder)):
        if part.usual:
            rows[:, column] = random.triangular(
                part.usual[0], np.mean(part.usual), part.usual[1], count
            )
        else:
            rows[:, column] += part.scale[0] + part.fill
    rows[::8, ::3] = np.nan
    return rows.astype(input_type(encoder))


def as_table(rows: np.ndarray, encoder: TableEncoder) -> pa.Table | sparse.csr_array:
    if encoder.names is None:
        return sparse.csr_array(rows)
    return pa.table([cells.from_numpy(column.copy()) for column in rows.T], names=encoder.names)
