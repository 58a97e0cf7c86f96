"""The feature matrix, as shards that are fetched only when they are read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import sparse

type Matrix = np.ndarray | sparse.csr_array
BlockKind = Literal["image", "columns", "codes", "text", "sentences"]
Parts = tuple[tuple[int, ...], ...]


class ColumnBlock(NamedTuple):
    """Neighbouring features of one kind.

    `columns` are numbers, dates and categories with few values. `codes` are the one-hot values of
    one category with many, and `text` is one column's TF-IDF. `sentences` come from a pretrained
    encoder of the text.
    """

    kind: BlockKind
    start: int
    stop: int


@dataclass(frozen=True)
class Features:
    """Rows of features in consecutive shards. Treat whatever it returns as read-only.

    Image features are float16. A table's are float32 or float64, dense or CSR.
    """

    shards: Sequence[Any]  # matrices, or handles that `fetch` turns into matrices
    sizes: tuple[int, ...]
    row_shape: tuple[int, ...]  # (width,) for vectors, (height, width, channels) for maps
    fetch: Callable[[Any], Matrix] | None = None
    parts: Parts = ()  # for each backbone, the widths of its pooled vectors; empty for a table
    is_sparse: bool = False
    name: str = ""  # a fingerprint of what they are computed from, where the driver lacks them
    column_blocks: tuple[ColumnBlock, ...] = ()  # in order; empty unless an encoder knows them

    @classmethod
    def of(cls, matrix: Matrix, parts: Parts = ()) -> "Features":
        rows, *shape = matrix.shape
        return cls([matrix], (rows,), tuple(shape), parts=parts, is_sparse=sparse.issparse(matrix))

    def __len__(self) -> int:
        return sum(self.sizes)

    @property
    def kinds(self) -> set[str]:
        return {block.kind for block in self.column_blocks}

    @cached_property
    def starts(self) -> np.ndarray:
        """(shards + 1,) the first row of each shard."""
        return np.concatenate([[0], np.cumsum(self.sizes)])

    def shard(self, index: int) -> Matrix:
        handle = self.shards[index]
        return handle if self.fetch is None else self.fetch(handle)

    def holding(self, indices: np.ndarray) -> "Features":
        """The same rows, with the shards `indices` fetched once and the others out of reach."""
        held = {int(index): self.shard(index) for index in indices}
        return replace(self, shards=range(len(self.sizes)), fetch=held.__getitem__)

    def select(self, columns: np.ndarray) -> "Features":
        """Only the ascending `columns`, in this process. They hold all of an image's or none."""
        shards = [self.shard(index)[:, columns] for index in range(len(self.sizes))]
        return self.of_columns(columns, shards, None)

    def of_columns(self, columns: np.ndarray, shards: Sequence[Any], fetch: Any) -> "Features":
        """As `select`, from shards that hold just those columns."""
        moved = (
            ColumnBlock(kind, *np.searchsorted(columns, ends).tolist())
            for kind, *ends in self.column_blocks
        )
        blocks = tuple(block for block in moved if block.start < block.stop)
        parts = self.parts if not blocks or blocks[0].kind == "image" else ()
        shape = (len(columns),)
        return Features(shards, self.sizes, shape, fetch, parts, self.is_sparse, self.name, blocks)

    def take(self, rows: np.ndarray) -> Matrix:
        """A copy of `rows`, in that order."""
        if len(self.sizes) == 1 or len(rows) == 0:
            return self.shard(0)[rows]
        owners = np.searchsorted(self.starts, rows, side="right") - 1
        pieces = [self.shard(s)[rows[owners == s] - self.starts[s]] for s in np.unique(owners)]
        joined = stack(pieces)
        if np.all(owners[:-1] <= owners[1:]):
            return joined
        return joined[np.argsort(np.argsort(owners, kind="stable"))]

    def blocks(self, rows: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, Matrix]]:
        """`rows`, at most `size` at a time, each lot with its features."""
        for start in range(0, len(rows), size):
            yield rows[start : start + size], self.take(rows[start : start + size])


def stack(pieces: Sequence[Matrix]) -> Matrix:
    if len(pieces) == 1:
        return pieces[0]
    if sparse.issparse(pieces[0]):
        return sparse.vstack(pieces, format="csr")
    return np.concatenate(pieces)
