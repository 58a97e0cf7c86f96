"""A user's `y` as `Targets`, and decisions back in the form of that `y`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from labelfleet.workers.errors import UserError
from labelfleet.workers.targets import UNKNOWN, Schema, Targets


@dataclass(frozen=True)
class Coding:
    """Tags are a matrix of 0 and 1. Anything else has one multi-class target a column."""

    schema: Schema
    classes: list[np.ndarray]  # of each target, sorted
    is_flat: bool  # `y` was one-dimensional
    sparse_type: type | None = None

    @classmethod
    def of(cls, y: Any) -> tuple["Coding", Targets]:
        if sparse.issparse(y):
            return cls._of_sparse(y)
        names, columns, is_flat = _columns(y)
        blanks = [_blanks(column) for column in columns]
        if all(blank.all() for blank in blanks):
            raise UserError("Input y contains NaN or blanks only, so there is nothing to learn.")
        classes = [_classes(n, c[~b]) for n, c, b in zip(names, columns, blanks, strict=True)]
        if not is_flat and all(c.dtype.kind in "biuf" and set(c) <= {0, 1} for c in classes):
            schema = Schema(names)
            classes = [np.array([0, 1], np.result_type(*{c.dtype for c in classes}))] * len(names)
        else:
            for name, own in zip(names, classes, strict=True):
                if len(own) == 0:
                    raise UserError(f"Target {name} of y is blank in every row; leave it out.")
            schema = Schema(names, tuple(tuple(map(str, own)) for own in classes))
        coding = cls(schema, classes, is_flat)
        codes = np.full((len(columns[0]), len(names)), UNKNOWN, "i1" if schema.is_tags else "i4")
        for target, (column, blank) in enumerate(zip(columns, blanks, strict=True)):
            known = column[~blank].astype(classes[target].dtype)
            codes[~blank, target] = np.searchsorted(classes[target], known)
        return coding, Targets.from_codes(schema, codes)

    @classmethod
    def _of_sparse(cls, y: Any) -> tuple["Coding", Targets]:
        matrix = sparse.csr_array(y)
        if matrix.ndim != 2 or not np.isin(matrix.data, (0, 1)).all():
            raise UserError("A sparse y must be (rows, labels) of 0 and 1; pass any other densely.")
        targets = Targets.from_tags([str(label) for label in range(y.shape[1])], matrix)
        kind = sparse.csr_matrix if sparse.isspmatrix(y) else sparse.csr_array
        return cls(targets.schema, [np.array([0, 1], y.dtype)] * y.shape[1], False, kind), targets

    def decode(self, decisions: sparse.csr_array) -> Any:
        """From (rows, outputs) bool."""
        if self.schema.is_tags:
            tags = decisions.astype(self.classes[0].dtype)
            return tags.toarray() if self.sparse_type is None else self.sparse_type(tags)
        codes = decisions.indices.reshape(-1, len(self.classes)) - self.schema.offsets[:-1]
        columns = [own[codes[:, target]] for target, own in enumerate(self.classes)]
        if self.is_flat:
            return columns[0]
        is_mixed = len({own.dtype.kind for own in self.classes}) > 1
        return np.stack(columns, axis=1, dtype=object if is_mixed else None)

    def matches(self, y: Any, predicted: Any) -> np.ndarray:
        """(rows,) whether every known cell of `y` is as predicted; NaN where none is known."""
        if np.shape(y)[0] != predicted.shape[0]:
            raise UserError(f"X has {predicted.shape[0]} rows, and y has {np.shape(y)[0]}.")
        if sparse.issparse(y) and sparse.issparse(predicted):
            return (sparse.csr_array(y != predicted).sum(axis=1) == 0).astype(float)
        y, predicted = (m.toarray() if sparse.issparse(m) else m for m in (y, predicted))
        columns, guesses = _columns(y)[1], predicted.reshape(len(predicted), -1).T
        if len(columns) != len(guesses):
            raise UserError(f"y has {len(columns)} targets, and the model has {len(guesses)}.")
        right, any_known = np.ones(len(predicted), bool), np.zeros(len(predicted), bool)
        for column, guess in zip(columns, guesses, strict=True):
            known = ~_blanks(column)
            right[known] &= column[known] == guess[known]
            any_known |= known
        return np.where(any_known, right, np.nan)


def _columns(y: Any) -> tuple[tuple[str, ...], list[np.ndarray], bool]:
    """The targets' names and values, and whether `y` is one-dimensional."""
    if hasattr(y, "iloc") and y.ndim == 2:  # each column of a DataFrame keeps its own type
        names = tuple(map(str, y.columns))
        columns = [y.iloc[:, target].to_numpy() for target in range(len(names))]
        is_flat = False
    else:
        try:
            array = np.asarray(y)
        except ValueError:  # rows of different lengths
            array = np.asarray(y, object)
        if array.dtype.kind == "U" and isinstance(y, list | tuple):
            array = np.asarray(y, object)  # or numbers and NaN beside text would turn into text
        if array.ndim not in (1, 2):
            raise UserError(f"y must be (rows,) or (rows, targets), not of shape {array.shape}.")
        is_flat = array.ndim == 1
        columns = [array] if is_flat else list(array.T)
        names = tuple(map(str, range(len(columns))))
    if not columns or len(set(names)) < len(names):
        raise UserError("y needs at least one target, and each under a name of its own.")
    return names, columns, is_flat


def _blanks(column: np.ndarray) -> np.ndarray:
    if column.dtype.kind == "O":
        return np.array([_is_blank(value) for value in column], bool)
    return np.char.strip(column) == "" if column.dtype.kind == "U" else column != column


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list | tuple | set | np.ndarray):
        raise UserError(
            "y holds lists of labels; turn them into a matrix with MultiLabelBinarizer."
        )
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def _classes(name: str, known: np.ndarray) -> np.ndarray:
    try:
        classes = np.unique(known)
    except TypeError as error:
        raise UserError(f"Target {name} of y mixes text and numbers; use one of them.") from error
    if classes.dtype.kind == "O" and not any(isinstance(value, str) for value in classes):
        classes = np.array(classes.tolist())
    if classes.dtype.kind == "f" and not np.isfinite(classes).all():
        raise UserError(f"Input y contains infinity, in target {name}; a class cannot be that.")
    # A few fractions, such as ratings by halves, are classes; a new one in most rows is not.
    is_fractional = classes.dtype.kind == "f" and np.any(classes % 1)
    if classes.dtype.kind == "c" or (is_fractional and len(classes) > len(known) / 4):
        raise UserError(f"Unknown label type: target {name} of y is continuous; bin it first.")
    return classes
