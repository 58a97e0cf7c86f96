"""Feature columns that stay in their Parquet files until a task reads its part of them."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from labelfleet.orchestrator.data.columns.feature_columns import is_sparse, match_features
from labelfleet.orchestrator.data.parquet_files import Part, spread
from labelfleet.orchestrator.data.sheet import Sheet
from labelfleet.workers.errors import UserError

_SAMPLED_PARTS = 16


@dataclass(frozen=True, eq=False)
class ParquetTable:
    """It holds no values, so it is small to pickle. No part is empty."""

    parts: list[Part]
    stored_names: list[str]  # of the feature columns, as the files spell them
    features: dict[str, Any]  # the layout's entry, which names and types them
    date_order: str | None = None

    @property
    def sizes(self) -> list[int]:
        """The rows of each part."""
        return [len(part.rows) for part in self.parts]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.sizes), len(self.stored_names)

    @property
    def locations(self) -> list[str]:
        return list(dict.fromkeys(part.file.location for part in self.parts))

    @property
    def stamp(self) -> str:
        """Changes with the files' paths, sizes and times, and with the rows and columns taken."""
        digest = hashlib.sha256(repr((self.stored_names, sorted(self.features.items()))).encode())
        for part in self.parts:
            rows = part.rows if isinstance(part.rows, range) else part.rows.tobytes()
            digest.update(repr((part.file, part.groups, rows)).encode())
        return digest.hexdigest()[:32]

    def part(self, index: int) -> "ParquetTable":
        return replace(self, parts=[self.parts[index]])

    def take(self, rows: np.ndarray) -> "ParquetTable":
        """`rows` must ascend."""
        rows = np.asarray(rows, np.int64)
        if (np.diff(rows) <= 0).any():
            raise ValueError("rows of a table on disk must be taken in ascending order")
        starts = np.cumsum([0, *self.sizes])
        pieces = np.split(rows, np.searchsorted(rows, starts[1:-1]))
        chosen = zip(self.parts, pieces, starts, strict=False)
        parts = [_taken(part, own - start) for part, own, start in chosen if len(own)]
        return replace(self, parts=parts)

    def sample(self, rows: int) -> "ParquetTable":
        """About so many rows, drawn from a bounded number of parts that lie far apart."""
        if rows >= self.shape[0]:
            return self
        enough = 2 * rows * len(self.parts) // self.shape[0]  # of parts, where they are small
        table = replace(self, parts=spread(self.parts, max(_SAMPLED_PARTS, enough)))
        size = table.shape[0]
        return table.take(np.sort(np.random.default_rng(0).choice(size, min(rows, size), False)))

    def read(self) -> pa.Table:
        """The columns, named and typed as those of a table that was read whole."""
        tables = [self._read_part(part) for part in self.parts]
        return (
            sparse.vstack(tables, "csr") if is_sparse(self.features) else pa.concat_tables(tables)
        )

    def _read_part(self, part: Part) -> pa.Table:
        sheet = Sheet.of_table("Parquet", part.read(self.stored_names))
        try:
            return match_features(sheet, self.features, self.date_order)
        except UserError as error:
            where = f"{part.file.location}, counting from row group {part.groups.start}"
            raise UserError(f"{where}: ", *error.args) from None


def _taken(part: Part, own: np.ndarray) -> Part:
    rows = part.rows
    if own[-1] - own[0] + 1 == len(own):
        return replace(part, rows=rows[own[0] : own[-1] + 1])
    return replace(
        part, rows=(own + rows.start).astype(np.int32) if isinstance(rows, range) else rows[own]
    )
