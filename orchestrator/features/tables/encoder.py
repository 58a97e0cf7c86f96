"""A table's columns as a matrix of numbers, in the same way for training and prediction."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from labelfleet.orchestrator.data import cells
from labelfleet.workers.errors import UserError

MAX_CATEGORIES = 1000  # a column's commonest values; the rest share one more output
MAX_SPARSE_DENSITY = 0.2  # a matrix with a smaller share of non-zeros is kept as CSR


@dataclass(frozen=True)
class TableEncoder:
    """One output a number and one a category, in column order; then the indicators of gaps.

    A missing number becomes its column's training mean, or 0 in a sparse table. A blank category
    is a value like any other, and one that training never saw sets no output. Nothing is scaled.
    """

    width: int  # columns of the table
    names: list[str] | None  # None for a sparse table, whose columns the reader has matched
    means: list[float]
    categories: dict[str, list[str]]
    capped: list[str]  # categorical columns with an output for their rarer values
    gaps: list[int]  # columns that had missing numbers in training
    is_sparse: bool

    @classmethod
    def fit(cls, table: pa.Table | sparse.csr_array) -> "TableEncoder":
        if not isinstance(table, pa.Table):
            gaps = np.unique(table.indices[np.isnan(table.data)]).tolist()
            stays_sparse = table.nnz < 0.9 * table.shape[0] * table.shape[1]  # libsvm may be full
            return cls(table.shape[1], None, [], {}, [], gaps, bool(stays_sparse))

        means, categories, capped, gaps = [], {}, [], []
        filled = outputs = 0
        for index, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
            if _is_categorical(column):
                coded = cells.Coded.of_categories(column)
                ranked = sorted(zip(-coded.counts(), coded.values, strict=True))[:MAX_CATEGORIES]
                categories[name] = sorted((value for _, value in ranked), key=cells.natural_order)
                capped += [name] * (len(coded.values) > MAX_CATEGORIES)
                means.append(0.0)
                filled, outputs = filled + len(column), outputs + len(ranked)
                continue
            values = _numbers(name, column)
            known = values[~np.isnan(values)]
            means.append(float(known.mean(dtype=np.float64)) if len(known) else 0.0)
            gaps += [index] * (len(known) < len(values))
            filled, outputs = filled + int(np.count_nonzero(values)), outputs + 1
        is_sparse = filled < MAX_SPARSE_DENSITY * outputs * table.num_rows
        return cls(
            table.num_columns, table.column_names, means, categories, capped, gaps, is_sparse
        )

    @property
    def n_outputs(self) -> int:
        extra = sum(len(values) - 1 for values in self.categories.values())
        return self.width + extra + len(self.capped) + len(self.gaps)

    def transform(self, table: pa.Table | sparse.csr_array) -> np.ndarray | sparse.csr_array:
        """(rows, n_outputs) float32."""
        if isinstance(table, pa.Table) != (self.names is not None):
            raise UserError("The table is not of the kind, sparse or named, that the run knows.")
        if self.names is None:
            return self._transform_sparse(table)
        shape = (table.shape[0], self.n_outputs)
        if self.is_sparse:
            rows, columns, values = map(np.concatenate, zip(*self._entries(table), strict=True))
            places = (rows.astype(np.int32), columns.astype(np.int32))
            return sparse.csr_array((values, places), shape=shape, dtype=np.float32)
        matrix = np.zeros(shape, np.float32)
        for rows, columns, values in self._entries(table):
            matrix[rows, columns] = values
        return matrix

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "TableEncoder":
        return cls(**stored)

    def _entries(self, table: pa.Table) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """The rows, outputs and values of the non-zeros, a column at a time."""
        assert self.names is not None
        columns = dict(zip(table.column_names, table.columns, strict=True))
        if absent := [name for name in self.names if name not in columns]:
            raise UserError(f"The table lacks the feature columns {cells.listing(absent)}.")
        first_gap = self.n_outputs - len(self.gaps)
        indicators = {column: first_gap + index for index, column in enumerate(self.gaps)}
        output = 0
        for index, name in enumerate(self.names):
            if name in self.categories:
                known = self.categories[name]
                places = cells.Coded.of_categories(columns[name]).positions(known)
                if name in self.capped:
                    places[places < 0] = len(known)
                rows = np.flatnonzero(places >= 0)
                yield rows, output + places[rows], np.ones(len(rows), np.float32)
                output += len(known) + (name in self.capped)
                continue
            values = _numbers(name, columns[name])
            missing = np.flatnonzero(np.isnan(values))
            values[missing] = self.means[index]
            rows = np.flatnonzero(values)
            yield rows, np.full(len(rows), output), values[rows]
            if index in indicators:
                ones = np.ones(len(missing), np.float32)
                yield missing, np.full(len(missing), indicators[index]), ones
            output += 1

    def _transform_sparse(self, table: sparse.csr_array) -> np.ndarray | sparse.csr_array:
        if table.shape[1] != self.width:
            raise UserError(
                f"The table has {table.shape[1]:,} columns; the run has {self.width:,}."
            )
        matrix = sparse.csr_array(table, copy=True)
        matrix.data = _finite("The sparse table", matrix.data)
        if self.gaps:
            indicators = matrix[:, self.gaps]
            indicators.data = np.isnan(indicators.data).astype(np.float32)
            matrix = sparse.hstack([matrix, indicators], format="csr")
        matrix.data[np.isnan(matrix.data)] = 0
        matrix.eliminate_zeros()
        matrix.sum_duplicates()
        if max(matrix.nnz, matrix.shape[1]) < 2**31:  # scikit-learn refuses 64-bit indices
            matrix.indices, matrix.indptr = sparse.safely_cast_index_arrays(matrix, np.int32)
        return matrix if self.is_sparse else matrix.toarray()


def _is_categorical(column: cells.Column) -> bool:
    return cells.is_text(column) or bool(pa.types.is_dictionary(column.type))


def _numbers(name: str, column: cells.Column) -> np.ndarray:
    try:
        values = cells.to_numpy(column.cast(pa.float64(), safe=False), np.nan)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise UserError(f"Column {name!r} must hold numbers: {error}") from None
    return _finite(f"Column {name!r}", values)


def _finite(name: str, values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = values.astype(np.float32)
    if np.isinf(values).any():
        raise UserError(f"{name} has an infinite number. Correct it, or leave it blank.")
    return values
