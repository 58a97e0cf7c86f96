"""The answers to learn, sparse, in one form for tags and for multi-dimensional targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

UNKNOWN = -1


@dataclass(frozen=True)
class Schema:
    """Names of the targets, and where each one's scores lie.

    Models score *outputs*. A tag has one output, its probability. A multi-class target has one
    for each of its classes, side by side.
    """

    names: tuple[str, ...]
    classes: tuple[tuple[str, ...], ...] | None = None  # None for tags

    @property
    def is_tags(self) -> bool:
        return self.classes is None

    @cached_property
    def widths(self) -> np.ndarray:
        """(targets,) outputs of each target."""
        if self.classes is None:
            return np.ones(len(self.names), np.int64)
        return np.array([len(classes) for classes in self.classes], np.int64)

    @cached_property
    def offsets(self) -> np.ndarray:
        """(targets + 1,) target t owns outputs offsets[t]:offsets[t + 1]."""
        return np.concatenate([[0], np.cumsum(self.widths)])

    @cached_property
    def owners(self) -> np.ndarray:
        """(outputs,) the target of each output."""
        return np.repeat(np.arange(len(self.names)), self.widths)

    @property
    def n_outputs(self) -> int:
        return int(self.offsets[-1])

    def outputs(self, columns: np.ndarray) -> np.ndarray:
        """The outputs of the targets `columns`, in that order."""
        widths = self.widths[columns]
        shift = self.offsets[columns] - (np.cumsum(widths) - widths)
        return np.repeat(shift, widths) + np.arange(widths.sum())

    def select(self, columns: np.ndarray) -> "Schema":
        classes = None if self.classes is None else tuple(self.classes[c] for c in columns)
        return Schema(tuple(self.names[c] for c in columns), classes)


@dataclass(frozen=True)
class Targets:
    """Each row's answers. Both matrices are boolean CSR arrays in canonical form."""

    schema: Schema
    positives: sparse.csr_array  # (rows, outputs): the tags present, or each target's class
    unknown: sparse.csr_array  # (rows, targets): blank cells, left out of losses and metrics

    @classmethod
    def from_tags(cls, names: Sequence[str], positives: Any, unknown: Any = None) -> "Targets":
        """From (rows, labels) indicator matrices, dense or sparse."""
        present = _canonical(positives)
        return cls(
            Schema(tuple(names)), present, _canonical(present.shape if unknown is None else unknown)
        )

    @classmethod
    def from_codes(cls, schema: Schema, codes: np.ndarray) -> "Targets":
        """From (rows, targets) class numbers, which are 0 or 1 for tags, or UNKNOWN."""
        if schema.is_tags:
            return cls.from_tags(schema.names, codes == 1, codes == UNKNOWN)
        rows, columns = np.nonzero(codes != UNKNOWN)
        cells = (rows, schema.offsets[columns] + codes[rows, columns])
        positives = sparse.coo_array(
            (np.ones(len(rows), bool), cells), shape=(len(codes), schema.n_outputs)
        )
        return cls(schema, _canonical(positives), _canonical(codes == UNKNOWN))

    def __len__(self) -> int:
        return int(self.positives.shape[0])

    def counts(self) -> np.ndarray:
        """(outputs,) rows that have each tag or class."""
        return np.bincount(self.positives.indices, minlength=self.schema.n_outputs)

    def codes(self) -> np.ndarray:
        """The inverse of `from_codes`. It is dense, so take a unit's rows or columns first."""
        rows, outputs = self.positives.nonzero()
        codes = np.zeros(self.unknown.shape, np.int8 if self.schema.is_tags else np.int32)
        columns = self.schema.owners[outputs]
        codes[rows, columns] = 1 if self.schema.is_tags else outputs - self.schema.offsets[columns]
        codes[self.unknown.nonzero()] = UNKNOWN
        return codes

    def take(self, rows: np.ndarray | slice) -> "Targets":
        return Targets(self.schema, self.positives[rows], self.unknown[rows])

    def select(self, columns: np.ndarray) -> "Targets":
        return Targets(
            self.schema.select(columns),
            _canonical(self.positives[:, self.schema.outputs(columns)]),
            _canonical(self.unknown[:, columns]),
        )


def at(block: Any, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The values of single cells of a dense or CSR matrix."""
    return np.asarray(block[rows, columns]) if len(rows) else np.zeros(0, block.dtype)


def _canonical(matrix: Any) -> sparse.csr_array:
    # Arrays from the object store are read-only, so SciPy must find nothing left to tidy.
    result = sparse.csr_array(matrix, dtype=bool, copy=True)
    result.sum_duplicates()
    result.eliminate_zeros()
    return result
