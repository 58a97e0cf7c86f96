"""A data file, read."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from workers.targets import Targets


@dataclass(frozen=True)
class Dataset:
    """Rows in the file's order. Exactly one of `images` and `table` is set."""

    source: str
    ids: list[str]  # as typed; row numbers from 1 where the file has none
    targets: Targets | None  # None when read for prediction
    images: list[str] | None = None  # absolute paths, which need not exist
    table: pa.Table | sparse.csr_array | None = None  # feature columns, not yet encoded
    groups: np.ndarray | None = None  # (rows,) int64 hashes of --group, alike in every file
    folds: np.ndarray | None = None  # (rows,) integer codes of --fold-column
    layout: dict[str, Any] = field(default_factory=dict)  # JSON; a run keeps it to read more files

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: np.ndarray) -> "Dataset":
        table = self.table
        if table is not None:
            table = table.take(rows) if isinstance(table, pa.Table) else table[rows]
        return replace(
            self,
            ids=[self.ids[row] for row in rows],
            targets=None if self.targets is None else self.targets.take(rows),
            images=None if self.images is None else [self.images[row] for row in rows],
            table=table,
            groups=None if self.groups is None else self.groups[rows],
            folds=None if self.folds is None else self.folds[rows],
        )
