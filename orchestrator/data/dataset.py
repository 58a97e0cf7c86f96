"""A data file, read."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from labelfleet.orchestrator.data.parquet_table import ParquetTable
from labelfleet.orchestrator.data.texts import taken
from labelfleet.workers.targets import Targets

type Table = pa.Table | sparse.csr_array | ParquetTable


@dataclass(frozen=True)
class Dataset:
    """Rows in the file's order. They have `images`, a `table`, or both."""

    source: str
    ids: Sequence[str]  # as typed; row numbers from 1 where the file has none
    targets: Targets | None  # None when read for prediction
    images: Sequence[str] | None = None  # absolute paths, which need not exist
    table: Table | None = None  # feature columns, not yet encoded
    groups: np.ndarray | None = None  # (rows,) int64 hashes of --group, alike in every file
    folds: np.ndarray | None = None  # (rows,) integer codes of --fold-column
    parts: np.ndarray | None = None  # (rows,) training, validation or test, where the file says
    digests: list[str] | None = None  # of the images' contents, once they are scanned
    signatures: np.ndarray | None = None  # (rows, bytes) int8 that find near copies, once scanned
    layout: dict[str, Any] = field(default_factory=dict)  # JSON; a run keeps it to read more files

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: np.ndarray) -> "Dataset":
        table = self.table
        if table is not None:
            table = table[rows] if isinstance(table, sparse.csr_array) else table.take(rows)
        return replace(
            self,
            ids=taken(self.ids, rows),
            targets=None if self.targets is None else self.targets.take(rows),
            images=None if self.images is None else taken(self.images, rows),
            digests=None if self.digests is None else [self.digests[row] for row in rows],
            signatures=None if self.signatures is None else self.signatures[rows],
            table=table,
            parts=None if self.parts is None else self.parts[rows],
            groups=None if self.groups is None else self.groups[rows],
            folds=None if self.folds is None else self.folds[rows],
        )


@dataclass(frozen=True)
class Images:
    paths: list[str]
    digests: list[str]

    @classmethod
    def of(cls, files: Sequence[Dataset]) -> "Images":
        paths = [path for file in files for path in file.images or ()]
        return cls(paths, [digest for file in files for digest in file.digests or ()])
