"""Rows that a program holds, as a run's features."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from labelfleet.orchestrator.data.columns.feature_columns import feature_names
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.reading import from_memory
from labelfleet.orchestrator.features.tables.checks import FEWEST_COMPARED, check_columns
from labelfleet.orchestrator.features.tables.encoder import TableEncoder
from labelfleet.orchestrator.features.tables.numeric import Blank, Number
from labelfleet.workers.features import Matrix
from labelfleet.workers.tables.numbers import LARGEST, NumberScales

_NO_OPTIONS = DataOptions()


def number_parts(encoder: TableEncoder) -> list[Number]:
    return [part for part in encoder.parts if isinstance(part, Number)]


def number_scales(encoder: TableEncoder) -> NumberScales:
    return NumberScales(*np.reshape([part.scale for part in number_parts(encoder)], (-1, 5)).T)


def other_columns(encoder: TableEncoder) -> list[str]:
    """Those that are not plain numbers."""
    names = (part.name for part in encoder.parts if not isinstance(part, Number | Blank))
    return list(dict.fromkeys(names))


class RowEncoder:
    """The reader takes 40 microseconds a column, so a few rows of ordinary numbers go round it."""

    def __init__(self, encoder: TableEncoder, layout: dict[str, Any]) -> None:
        self.encoder, self.layout = encoder, layout
        if encoder.beside_images:  # the images come another way, and no cell is taken for a path
            self.layout = layout | {"kind": "table", "image": None, "id": None}
        self._names = [] if other_columns(encoder) else feature_names(layout["features"])
        self._scales = number_scales(encoder)
        # Beyond these, the reader has a warning or an error to give.
        usual = [part.usual or (-LARGEST / 8, LARGEST / 8) for part in number_parts(encoder)]
        low, high = np.transpose(usual or [(-LARGEST / 8, LARGEST / 8)])
        self._lowest, self._highest = low - 3 * (high - low), high + 3 * (high - low)

    def encode(self, rows: Any, columns: DataOptions = _NO_OPTIONS) -> tuple[list[str], Matrix]:
        """The rows' ids and features."""
        if columns == _NO_OPTIONS and (values := self._ordinary_numbers(rows)) is not None:
            name = self.layout["id"]
            ids = [str(row.get(name, number)) for number, row in enumerate(rows, 1)]
            return ids, self._transform(values)
        data = from_memory(rows, self.layout, columns)
        check_columns(self.encoder, data)
        return list(data.ids), self.encoder.transform(data.table)

    def _ordinary_numbers(self, rows: Any) -> np.ndarray | None:
        if not (self._names and isinstance(rows, Sequence) and len(rows) < FEWEST_COMPARED):
            return None
        for row in rows:
            if not isinstance(row, Mapping):
                return None
            has_id = type(row.get(self.layout["id"])) in (str, int)
            if len(row) != len(self._names) + has_id:
                return None
        cells = [row.get(name) for row in rows for name in self._names]
        if not set(map(type, cells)) <= {float, int, np.float64} or max(map(abs, cells)) > LARGEST:
            return None
        values = np.array(cells, np.float64).reshape(len(rows), -1)
        is_ordinary = (values == 0) | ((self._lowest <= values) & (values <= self._highest))
        return values if is_ordinary.all() else None

    def _transform(self, values: np.ndarray) -> Matrix:
        if self.encoder.names is None:
            return self.encoder.transform(sparse.csr_array(values))
        features = np.zeros((len(values), self.encoder.n_outputs), np.float32)
        features[:, : values.shape[1]] = self._scales.transform(values)  # the blanks' flags follow
        return sparse.csr_array(features) if self.encoder.is_sparse else features
