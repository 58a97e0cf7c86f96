"""The values of an Arrow column, as the encoder needs them."""

import numpy as np
import pyarrow as pa

from labelfleet.orchestrator.data import cells


def is_categorical(column: cells.Column) -> bool:
    return cells.is_text(column) or bool(pa.types.is_dictionary(column.type))


def as_numbers(column: cells.Column) -> np.ndarray:
    """float64 with NaN for blanks. A timestamp is in seconds."""
    if pa.types.is_timestamp(column.type):
        return as_numbers(column.cast(pa.timestamp("ms"), safe=False).cast(pa.int64())) / 1000
    numbers = column if pa.types.is_float64(column.type) else column.cast(pa.float64(), safe=False)
    return cells.to_numpy(numbers, np.nan)


def is_blank(column: cells.Column) -> np.ndarray:
    if is_categorical(column):
        return cells.matches(cells.as_text(column), "^$")
    return np.isnan(as_numbers(column))
