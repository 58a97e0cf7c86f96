"""A list of strings that takes the memory of its text, where a Python list takes five times it."""

from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
import pyarrow as pa

from labelfleet.orchestrator.data import cells

_BLOCK = 65536


class Texts(Sequence[str]):
    """`prefix` and then each cell. Paths in one folder thus share the memory of the ids."""

    def __init__(self, column: cells.Column, prefix: str = "") -> None:
        self.column, self.prefix = cells.whole(column), prefix

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Texts":
        return texts if isinstance(texts, Texts) else cls(cells.strings(texts))

    def take(self, rows: np.ndarray) -> "Texts":
        return Texts(self.column.take(cells.from_numpy(np.asarray(rows, np.int64))), self.prefix)

    def __len__(self) -> int:
        return len(self.column)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if not isinstance(index, slice):
            return self.prefix + str(self.column[index].as_py())
        rows = np.arange(*index.indices(len(self)))
        return [self.prefix + text for text in self.take(rows).column.to_pylist()]

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _BLOCK):
            yield from self[start : start + _BLOCK]

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, list | Texts) and list(self) == list(other)

    def __add__(self, other: Sequence[str]) -> list[str]:
        return [*self, *other]

    def __radd__(self, other: Sequence[str]) -> list[str]:
        return [*other, *self]

    def __repr__(self) -> str:
        return f"Texts([{cells.listing(self)}])"


def taken(texts: Sequence[str], rows: np.ndarray) -> Sequence[str]:
    return texts.take(rows) if isinstance(texts, Texts) else [texts[row] for row in rows]


def row_numbers(rows: int) -> Texts:
    return Texts(cells.from_numpy(np.arange(1, rows + 1)).cast(pa.large_string()))
