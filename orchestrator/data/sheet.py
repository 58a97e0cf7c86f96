"""A file's columns, before anything says which are ids, features or targets."""

import csv
import fnmatch
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
from scipy import sparse

from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.data.parquet_files import ParquetFiles
from labelfleet.workers.errors import UserError

FORMATS = (
    "labelfleet reads CSV, TSV, Excel (.xlsx), Parquet, JSON, JSON Lines, COCO, FiftyOne, CVAT, "
    "Pascal VOC, YOLO, class folders, a .txt beside each image, fastText, ARFF and libsvm."
)
SAMPLE_ROWS = 1000
_CELLS_AT_A_TIME = 2**24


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
    files: ParquetFiles | None = None  # if set, `columns` holds only the rows `held_rows`
    held_rows: np.ndarray | None = None
    loaded: dict[str, cells.Column] = field(default_factory=dict)  # whole columns of `files`
    index: list[str] = field(default_factory=list)  # the columns that were pandas' index
    class_names: dict[str, list[str]] = field(default_factory=dict)  # of numbered classes
    base: str = ""  # the folder that the paths of images start at
    folders: list[str] = field(default_factory=list)  # where else the format keeps its images
    pictures: tuple[str, pa.Array] | None = None  # a column of image bytes, and their files
    unsure: cells.Column | None = None  # lists of labels that are unknown unless present
    _texts: dict[str, pa.Array] = field(default_factory=dict, init=False)
    _distinct: dict[str, tuple[pa.Array, np.ndarray]] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, format: str, names: Sequence[str], columns: Sequence[cells.Column]) -> "Sheet":
        names = [cells.clean_name(name) for name in names]
        refuse_repeats(names)
        rows = len(columns[0]) if columns else 0
        return cls(format, rows, dict(zip(names, columns, strict=True)))

    @classmethod
    def of_table(cls, format: str, table: pa.Table) -> "Sheet":
        sheet = cls.of(format, table.column_names, list(map(cells.plain, table.columns)))
        index = (table.schema.pandas_metadata or {}).get("index_columns", [])
        sheet.index = [name for name in index if isinstance(name, str)]
        return sheet

    @classmethod
    def of_tags(
        cls,
        format: str,
        tags: Mapping[str, Sequence[str]],
        vocabulary: Iterable[str] | None = None,
        parts: Sequence[str] | None = None,
    ) -> "Sheet":
        """From each image's labels and, where the format has them, its part of a split."""
        columns = {"image": cells.strings(tags), "labels": cells.string_lists(tags.values())}
        columns |= {"split": cells.strings(parts)} if parts and len(set(parts)) > 1 else {}
        declared = list(dict.fromkeys(map(cells.clean_name, vocabulary or [])))
        return cls(format, len(tags), columns, vocabulary=declared or None)

    @property
    def names(self) -> list[str]:
        return self.order or list(self.columns)

    def column(self, name: str) -> cells.Column:
        """All rows."""
        if self.files is None:
            return self.held(name)
        if name not in self.loaded:
            self.loaded[name] = self.files.read(self.stored_names([name]))[0]
        return self.loaded[name]

    def put(self, name: str, column: cells.Column) -> None:
        """Adds or replaces a column of all rows."""
        self.loaded[name] = column
        self._texts.pop(name, None)
        self._distinct.pop(name, None)
        self.columns[name] = (
            column if self.held_rows is None else cells.take(column, self.held_rows)
        )

    def name_classes(self, name: str) -> None:
        """Puts the names of `class_names` in place of a column's numbers. -1 is no class."""
        names, column = dict(enumerate(self.class_names[name])), self.column(name)
        if cells.is_list(column):
            rows = ([names.get(n, "") for n in row or ()] for row in cells.each(column))
            self.put(name, cells.string_lists(rows))
        else:
            self.put(name, cells.strings(names.get(n, "") for n in cells.each(column)))

    def each_coded(self, names: Sequence[str]) -> Iterator[tuple[str, cells.Coded]]:
        """Columns as categories. Those on disk are read a few at a time, and not kept."""
        for block in cells.blocks_of(names, max(1, _CELLS_AT_A_TIME // self.rows)):
            absent = [name for name in block if self.files and name not in self.loaded]
            if self.files is not None and absent:
                table = self.files.read(self.stored_names(absent))
                self.loaded.update(zip(absent, table.columns, strict=True))
            yield from ((name, self.coded(name)) for name in block)
            for name in absent:
                del self.loaded[name]

    def stored_names(self, names: Sequence[str]) -> list[str]:
        return [self._stored_names[name] for name in names]

    def in_memory(self) -> "Sheet":
        """The rows that `columns` holds."""
        if self.files is None:
            return self
        return replace(
            self, files=None, held_rows=None, rows=len(next(iter(self.columns.values())))
        )

    @cached_property
    def _stored_names(self) -> dict[str, str]:
        return {cells.clean_name(name): name for name in self.files.names} if self.files else {}

    def held(self, name: str) -> cells.Column:
        """The rows that are in memory."""
        if name in self.columns:
            return self.columns[name]
        return cells.from_numpy(self._by_column[:, [self.matrix_names[name]]].toarray().ravel())

    def text(self, name: str) -> pa.Array:
        if name not in self._texts:
            self._texts[name] = cells.as_text(self._scalars(name))
        return self._texts[name]

    def coded(self, name: str) -> cells.Coded:
        """A column as categories."""
        return cells.Coded.of_categories(self._scalars(name))

    def sample(self, name: str) -> pa.Array:
        """The first cells as text; none for a column of lists or of the sparse matrix."""
        column = self.columns.get(name)
        if column is None or not cells.is_scalar(column):
            return cells.strings([])
        return cells.as_text(column[:SAMPLE_ROWS])

    def distinct(self, name: str) -> tuple[pa.Array, np.ndarray]:
        """A column's distinct texts, and each row's place among them."""
        if name not in self._distinct:
            self._distinct[name] = cells.encode(self.text(name))
        return self._distinct[name]

    def repeats(self, name: str) -> bool:
        """Whether so many ids come again that a row must be one pair of an image and a label."""
        return len(self.distinct(name)[0]) <= 0.9 * self.rows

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


@contextmanager
def naming(source: str) -> Iterator[None]:
    """Starts the message of any mistake with the file that has it."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{source}: ", *error.args) from None


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def refuse_repeats(names: Sequence[str]) -> None:
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise UserError(
            f"more than one column is called {cells.listing(repeated)}. Give each its own name, "
            "in a single header line."
        )
