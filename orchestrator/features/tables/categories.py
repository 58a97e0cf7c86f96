"""Columns of categories, one-hot."""

import unicodedata
from collections import Counter
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa
from scipy import sparse

from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.features.tables.hashing import hash_texts
from labelfleet.orchestrator.features.tables.vocabulary import FEWEST_ROWS, Vocabulary
from labelfleet.workers.features import BlockKind

MOST_VALUES = 32  # a column with more gets a block of its own
FEWEST_REPEATS = 0.1  # of the rows: with fewer that share a value, the column only names its rows


@dataclass(frozen=True)
class Category:
    """A blank is a value like any other."""

    block: ClassVar[BlockKind] = "columns"

    name: str
    values: list[str]
    has_other: bool  # one more output, for rare and new values; without it they set none

    @property
    def width(self) -> int:
        return len(self.values) + self.has_other

    def transform(self, table: pa.Table) -> sparse.csr_array:
        coded = cells.Coded.of_categories(table[self.name])
        exact = {value: place for place, value in enumerate(self.values)}
        spellings = Counter(map(_folded, self.values))
        alike = {_folded(v): place for v, place in exact.items() if spellings[_folded(v)] == 1}
        other = len(self.values) if self.has_other else -1
        places = [exact.get(value, alike.get(_folded(value), other)) for value in coded.values]
        return _one_hot(np.array(places, np.int32)[coded.codes], self.width)


@dataclass(frozen=True)
class ManyCategories:
    """Boosted trees read this block as each value's out-of-fold mean label."""

    block: ClassVar[BlockKind] = "codes"

    name: str
    vocabulary: Vocabulary

    @property
    def width(self) -> int:
        return len(self.vocabulary)

    def transform(self, table: pa.Table) -> sparse.csr_array:
        coded = _coded_alike(table[self.name])
        return _one_hot(self.vocabulary.outputs(hash_texts(coded.values))[coded.codes], self.width)


def fit_categories(name: str, column: cells.Column, most: int) -> Category | ManyCategories:
    """With at most `most` outputs."""
    coded = cells.Coded.of_categories(column)
    rows = coded.counts()
    common = [value for value, n in zip(coded.values, rows, strict=True) if n >= FEWEST_ROWS]
    shared = rows[(rows > 1) & (rows < FEWEST_ROWS)].sum() > FEWEST_REPEATS * len(column)
    if len(common) <= MOST_VALUES and not (shared and len(rows) > MOST_VALUES):
        return Category(name, sorted(common, key=cells.natural_order), len(common) < len(rows))
    coded = _coded_alike(column)
    rows = coded.counts()
    rare = int(np.count_nonzero(rows < FEWEST_ROWS))
    return ManyCategories(name, Vocabulary.fit(hash_texts(coded.values), rows, rare, most)[0])


def _coded_alike(column: cells.Column) -> cells.Coded:
    coded = cells.Coded.of_categories(column)
    return coded.renamed(list(map(_folded, coded.values)))


def _folded(value: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", value).casefold().split())


def _one_hot(places: np.ndarray, width: int) -> sparse.csr_array:
    """A place of -1 sets no output."""
    starts = np.append(0, np.cumsum(places >= 0)).astype(np.int32)
    entries = (np.ones(starts[-1], np.float32), places[places >= 0], starts)
    return sparse.csr_array(entries, (len(places), width))
