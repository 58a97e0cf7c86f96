"""A file's columns, before anything says which are ids, features or targets."""

import csv
import fnmatch
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import pyarrow as pa
from scipy import sparse

from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.data.parquet_files import ParquetFiles
from labelfleet.workers.errors import UserError

SAMPLE_ROWS = 1000


@dataclass
class Sheet:
    """Named columns, with what the format itself declares about them.

    Sparse formats keep their numeric columns in `matrix`, where NaN is a missing value.
    """

    format: str
    rows: int
    columns: dict[str, cells.Column]
    matrix: sparse.csr_array | None = None
    matrix_names: dict[str, int] = field(default_factory=dict)  # ARFF: name to column
    matrix_numbers: range | None = None  # libsvm: the index that the file gives each column
    targets: list[str] | None = None
    classes: dict[str, list[str]] = field(default_factory=dict)  # of nominal columns
    vocabulary: list[str] | None = None  # of the list column
    order: list[str] | None = None  # all names, where some are in `matrix`
    files: ParquetFiles | None = None  # if set, `columns` holds only a sample of the rows
    _loaded: dict[str, cells.Column] = field(default_factory=dict)

    @classmethod
    def of(cls, format: str, names: Sequence[str], columns: Sequence[cells.Column]) -> "Sheet":
        names = [cells.clean_name(name) for name in names]
        refuse_repeats(names)
        rows = len(columns[0]) if columns else 0
        return cls(format, rows, dict(zip(names, columns, strict=True)))

    @classmethod
    def of_table(cls, format: str, table: pa.Table) -> "Sheet":
        return cls.of(format, table.column_names, list(map(cells.plain, table.columns)))

    @property
    def names(self) -> list[str]:
        return self.order or list(self.columns)

    def column(self, name: str) -> cells.Column:
        """All rows."""
        if self.files is None or name not in self._stored_names:
            return self.held(name)
        if name not in self._loaded:
            self.load([name])
        return self._loaded[name]

    def load(self, names: Sequence[str]) -> None:
        """Reads several columns in one pass over the files."""
        if self.files is not None and names:
            table = self.files.read(self.stored_names(names))
            self._loaded.update(zip(names, table.columns, strict=True))

    def stored_names(self, names: Sequence[str]) -> list[str]:
        return [self._stored_names[name] for name in names]

    def in_memory(self) -> "Sheet":
        """The rows that `columns` holds."""
        if self.files is None:
            return self
        return replace(self, files=None, rows=len(next(iter(self.columns.values()))))

    @cached_property
    def _stored_names(self) -> dict[str, str]:
        return {cells.clean_name(name): name for name in self.files.names} if self.files else {}

    def held(self, name: str) -> cells.Column:
        """The rows that are in memory."""
        if name in self.columns:
            return self.columns[name]
        return cells.from_numpy(self._by_column[:, [self.matrix_names[name]]].toarray().ravel())

    def text(self, name: str) -> pa.Array:
        return cells.as_text(self._scalars(name))

    def coded(self, name: str) -> cells.Coded:
        """A column as categories."""
        return cells.Coded.of_categories(self._scalars(name))

    def sample(self, name: str) -> pa.Array:
        """The first cells as text; none for a column of lists or of the sparse matrix."""
        column = self.columns.get(name)
        if column is None or not cells.is_scalar(column):
            return cells.strings([])
        return cells.as_text(column[:SAMPLE_ROWS])

    def repeats(self, name: str) -> bool:
        """Whether so many ids come again that a row must be one pair of an image and a label."""
        return bool(len(self.text(name).unique()) <= 0.9 * self.rows)

    def _scalars(self, name: str) -> cells.Column:
        if not cells.is_scalar(column := self.column(name)):
            raise UserError(
                f"column {name!r} holds {column.type}, where one value a row is needed. "
                "Name a column of label lists with --labels; leave others out with --ignore."
            )
        return column

    def find(self, name: str) -> str | None:
        """The column called `name`, exactly, or else in another letter case or spacing."""
        name = cells.clean_name(name)
        if name in self.columns or name in self.matrix_names:
            return name
        return self._by_folded_name.get(_folded(name))

    def match(self, names: Sequence[str]) -> list[str | None]:
        """As `find` for each name, but a column that is one of `names` stands for no other."""
        exact = set(names)
        found = ((name, self.find(name)) for name in names)
        return [None if own != name and own in exact else own for name, own in found]

    def require(self, name: str, flag: str) -> str:
        found = self.find(name)
        if found is None:
            raise UserError(
                f"{flag} names {name!r}, which is not a column. "
                f"The columns are {cells.listing(self.names, 20)}."
            )
        return found

    def select(self, typed: str | Sequence[str] | None, flag: str) -> list[str]:
        """The columns of an option: names, patterns such as `y*`, and ranges `first..last`."""
        if not typed:
            return []
        if isinstance(typed, str):
            typed = [typed] if self.find(typed) else next(csv.reader([typed]))
        chosen = []
        for item in filter(None, (item.strip() for item in typed)):
            first, dots, last = item.partition("..")
            if found := self.find(item):
                chosen.append(found)
            elif dots:
                ends = sorted(self.names.index(self.require(end, flag)) for end in (first, last))
                chosen += self.names[ends[0] : ends[1] + 1]
            else:
                chosen += fnmatch.filter(self.names, item) or [self.require(item, flag)]
        return list(dict.fromkeys(chosen))

    @cached_property
    def _by_column(self) -> sparse.csc_array:
        return sparse.csc_array(self.matrix)

    @cached_property
    def _by_folded_name(self) -> dict[str, str]:
        counts = Counter(map(_folded, self.names))
        return {_folded(name): name for name in self.names if counts[_folded(name)] == 1}


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def refuse_repeats(names: Sequence[str]) -> None:
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise UserError(
            f"more than one column is called {cells.listing(repeated)}. Give each its own name, "
            "in a single header line."
        )
