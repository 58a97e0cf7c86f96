"""A table's columns as a matrix of numbers, in the same way for training and prediction."""

import itertools
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.features.tables.categories import (
    Category,
    ManyCategories,
    fit_categories,
)
from labelfleet.orchestrator.features.tables.numeric import (
    Blank,
    Cycles,
    Number,
    check_finite,
    fit_time,
)
from labelfleet.orchestrator.features.tables.text import Text
from labelfleet.orchestrator.features.tables.values import is_blank, is_categorical
from labelfleet.orchestrator.features.tables.vocabulary import Vocabulary
from labelfleet.workers.errors import UserError
from labelfleet.workers.features import ColumnBlock, Matrix

MAX_SPARSE_DENSITY = 0.2  # a matrix with a smaller share of non-zeros is kept as CSR
# The most outputs of one column. Beside an image's features, the matrix is dense.
MOST_OUTPUTS, MOST_OUTPUTS_BESIDE_IMAGES = 2**17, 2048
MOST_INTERVALS = 10  # between pairs of dates
DENSITY_ROWS = 2000

type Part = Number | Blank | Cycles | Category | ManyCategories | Text
_PARTS = {kind.__name__: kind for kind in (Number, Blank, Cycles, Category, ManyCategories, Text)}


@dataclass(frozen=True)
class TableEncoder:
    """The outputs of its `parts`, side by side. A sparse table has no parts, and keeps its own."""

    width: int  # columns of the table
    names: list[str] | None  # None for a sparse table, whose columns the reader has matched
    parts: list[Part]
    blank_shares: list[float]  # of each named column's training rows
    gaps: list[int]  # columns of a sparse table that had missing numbers in training
    is_sparse: bool
    dtype: str = "float32"
    beside_images: bool = False  # its outputs follow the features of each row's image
    text_encoder: str = ""  # the digest of the sentence encoder whose vectors follow its outputs

    @classmethod
    def fit(cls, table: pa.Table | sparse.csr_array, beside_images: bool = False) -> "TableEncoder":
        if not isinstance(table, pa.Table):
            gaps = np.unique(table.indices[np.isnan(table.data)]).tolist()
            stays_sparse = table.nnz < 0.9 * table.shape[0] * table.shape[1]  # libsvm may be full
            dtype = "float64" if (abs(table.data) > 2**24).any() else "float32"  # Unix times
            return cls(table.shape[1], None, [], [], gaps, bool(stays_sparse), dtype, beside_images)
        shares = [round(float(is_blank(column).mean()), 2) for column in table.columns]
        parts = _fit_parts(table, beside_images)
        encoder = cls(table.num_columns, table.column_names, parts, shares, [], is_sparse=True)
        if beside_images:
            return replace(encoder, is_sparse=False, beside_images=True)
        if any(part.block != "columns" for part in parts):
            return encoder
        rows = np.arange(0, len(table), -(-len(table) // DENSITY_ROWS))
        sample = encoder.transform(table.take(cells.from_numpy(rows)))
        density = sample.size / max(1, len(rows) * encoder.n_outputs)
        return replace(encoder, is_sparse=density < MAX_SPARSE_DENSITY)

    @property
    def n_outputs(self) -> int:
        if self.names is None:
            return self.width + len(self.gaps)
        return sum(part.width for part in self.parts)

    @property
    def text_columns(self) -> list[str]:
        return [part.name for part in self.parts if isinstance(part, Text)]

    def column_blocks(self) -> tuple[ColumnBlock, ...]:
        blocks, start = list[ColumnBlock](), 0
        for part in self.parts:
            joins = bool(blocks) and part.block == blocks[-1].kind == "columns"
            first = blocks.pop().start if joins else start
            start += part.width
            blocks.append(ColumnBlock(part.block, first, start))
        return tuple(blocks)

    def transform(self, table: pa.Table | sparse.csr_array) -> Matrix:
        """(rows, n_outputs)"""
        if isinstance(table, pa.Table) != (self.names is not None):
            raise UserError("The table is not of the kind, sparse or named, that the run knows.")
        if self.names is None:
            return self._transform_sparse(table)
        present = set(table.column_names)
        if absent := [name for name in self.names if name not in present]:
            raise UserError(f"The table lacks the feature columns {cells.listing(absent)}.")
        pieces = (part.transform(table) for part in self.parts)
        if self.is_sparse:
            columns = [sparse.csc_array(piece, dtype=np.float32) for piece in pieces]
            return _narrow_indices(sparse.hstack(columns, format="csc").tocsr())
        matrix, start = np.empty((len(table), self.n_outputs), np.float32), 0
        for piece in pieces:
            dense = piece if isinstance(piece, np.ndarray) else piece.toarray()
            matrix[:, start : (start := start + dense.shape[1])] = dense
        return matrix

    def to_json(self) -> dict[str, Any]:
        def plain(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            return {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in fields}

        stored = asdict(self, dict_factory=plain)
        pairs = zip(self.parts, stored["parts"], strict=True)
        return stored | {"parts": [[type(part).__name__, fields] for part, fields in pairs]}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "TableEncoder":
        if "means" in stored:
            return _from_format_1(**stored)
        return replace(cls(**stored), parts=[_part_from_json(*part) for part in stored["parts"]])

    def _transform_sparse(self, table: sparse.csr_array) -> Matrix:
        if table.shape[1] != self.width:
            raise UserError(
                f"The table has {table.shape[1]:,} columns; the run has {self.width:,}."
            )
        check_finite("The sparse table", table.data)
        matrix = sparse.csr_array(table, dtype=self.dtype, copy=True)
        if self.gaps:
            indicators = matrix[:, self.gaps]
            indicators.data = np.isnan(indicators.data).astype(self.dtype)
            matrix = sparse.hstack([matrix, indicators], format="csr")
        matrix.data[np.isnan(matrix.data)] = 0
        matrix.eliminate_zeros()
        matrix.sum_duplicates()
        return _narrow_indices(matrix) if self.is_sparse else matrix.toarray()


def _fit_parts(table: pa.Table, beside_images: bool) -> list[Part]:
    most = MOST_OUTPUTS_BESIDE_IMAGES if beside_images else MOST_OUTPUTS
    parts, blanks, dates = list[Part](), list[Part](), list[str]()
    for field, column in zip(table.schema, table.columns, strict=True):
        name = field.name
        if (field.metadata or {}).get(b"kind") == b"text":
            parts.append(Text.fit(name, column, most))
        elif is_categorical(column):
            parts.append(fit_categories(name, column, most))
        else:
            if pa.types.is_timestamp(column.type):
                parts += [fit_time(table, name), Cycles.fit(table, name)]
                dates.append(name)
            else:
                parts.append(Number.fit(table, name, always=beside_images))
            blanks += [Blank(name)] * bool(is_blank(column).any())
    for first, second in itertools.islice(itertools.combinations(dates, 2), MOST_INTERVALS):
        parts.append(replace(Number.fit(table, second, always=True, since=first), usual=()))
    order = ("columns", "codes", "text")
    return sorted(parts + blanks, key=lambda part: order.index(part.block))


def _part_from_json(kind: str, fields: dict[str, Any]) -> Part:
    own = dict(fields)
    if vocabulary := own.get("vocabulary"):
        hashes = np.array(vocabulary["hashes"], np.int64)
        own["vocabulary"] = Vocabulary(hashes, vocabulary["buckets"])
    for key, form in (("weights", np.array), ("scale", tuple), ("usual", tuple)):
        if key in own:
            own[key] = form(own[key])
    return _PARTS[kind](**own)


def _from_format_1(
    width: int,
    names: list[str] | None,
    means: list[float],
    categories: dict[str, list[str]],
    capped: list[str],
    gaps: list[int],
    is_sparse: bool,
) -> TableEncoder:
    """That encoder scaled nothing, and knew only numbers and categories."""
    if names is None:
        return TableEncoder(width, None, [], [], gaps, is_sparse)
    parts: list[Part] = [
        Category(name, categories[name], name in capped)
        if name in categories
        else Number(name, fill=mean)
        for name, mean in zip(names, means, strict=True)
    ]
    parts += [Blank(names[column]) for column in gaps]
    # It kept no shares, so a column that had any blank may be all blank.
    shares = [float(i in gaps or "" in categories.get(name, ())) for i, name in enumerate(names)]
    return TableEncoder(width, names, parts, shares, [], is_sparse)


def _narrow_indices(matrix: sparse.csr_array) -> sparse.csr_array:
    if max(matrix.nnz, matrix.shape[1]) < 2**31:  # scikit-learn refuses 64-bit indices
        matrix.indices, matrix.indptr = sparse.safely_cast_index_arrays(matrix, np.int32)
    return matrix
