"""The matrices that the logistic solver multiplies by: on any device, sparse or dense."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from workers.features import Matrix

SPARSE_BELOW = 0.12  # the share of non-zeros at which sparse products overtake dense ones
MAX_ROTATED = 2048  # beyond this many axes the eigenvectors cost more than they save
GRAM_ROWS = 4096


@dataclass(frozen=True)
class Device:
    """NumPy on the CPU, which spares importing torch; torch anywhere else, "cpu:0" included."""

    name: str = "cpu"

    @cached_property
    def xp(self) -> Any:
        if self.name == "cpu":
            return np
        import torch

        return torch

    def put(self, array: Any) -> Any:
        if self.name == "cpu":
            return array
        torch = self.xp
        if not sparse.issparse(array):
            return torch.tensor(array, device=self.name)
        rows = array.tocsr().sorted_indices()
        pieces = (self.put(piece) for piece in (rows.indptr, rows.indices, rows.data))
        return torch.sparse_csr_tensor(*pieces, size=rows.shape, check_invariants=False)

    def get(self, array: Any) -> np.ndarray:
        return array if self.name == "cpu" else array.cpu().numpy()


class Part:
    """Some columns of a design matrix, float32. Parts sit side by side without being joined."""

    def __init__(self, matrix: Any, device: Device) -> None:
        self.width = matrix.shape[1]
        self.matrix = device.put(matrix)
        self.transposed = self.matrix.T if isinstance(matrix, np.ndarray) else device.put(matrix.T)
        values = matrix.data if sparse.issparse(matrix) else matrix
        is_binary = np.array_equal(values[:8], values[:8] != 0) and np.array_equal(
            values, values != 0
        )
        self.squared_transposed = None if is_binary else device.put((matrix * matrix).T)

    def moments(self, row_weights: Any) -> tuple[Any, Any]:
        """Weighted sums of each column and of its square, (width, k) each."""
        first = self.transposed @ row_weights
        squared = self.squared_transposed
        return first, first if squared is None else squared @ row_weights


@dataclass(frozen=True)
class Basis:
    """Features in the coordinates that the solver likes.

    Dense features are centred and turned onto their principal axes. The L2 penalty is blind to
    both, so the optimum is the same, but a diagonal preconditioner now undoes correlation as well
    as scale. Sparse features stay as they are.
    """

    matrix: Matrix  # (rows, axes) float32
    centre: np.ndarray | None = None  # (features,)
    axes: np.ndarray | None = None  # (features, axes), orthonormal columns

    @classmethod
    def of(cls, features: Matrix) -> "Basis":
        rows, width = features.shape
        if sparse.issparse(features) or np.count_nonzero(features) < SPARSE_BELOW * rows * width:
            return cls(sparse.csr_array(features.astype(np.float32)))
        centre = features.mean(axis=0, dtype=np.float64)
        blocks = [slice(start, start + GRAM_ROWS) for start in range(0, rows, GRAM_ROWS)]
        axes = None
        if rows < width and rows <= MAX_ROTATED:  # the weights lie in the span of the rows
            span, spanned = np.linalg.qr((features - centre).T)
            axes = span @ np.linalg.eigh(spanned @ spanned.T)[1]
        elif width <= MAX_ROTATED:
            gram = np.zeros((width, width))
            for block in blocks:
                centred = features[block] - centre
                gram += centred.T @ centred
            axes = np.linalg.eigh(gram)[1]
        matrix = np.empty((rows, width if axes is None else axes.shape[1]), np.float32)
        for block in blocks:
            centred = features[block] - centre
            matrix[block] = centred if axes is None else centred @ axes
        return cls(matrix, centre, axes)

    def take(self, rows: np.ndarray) -> "Basis":
        """`rows` is sorted; all of them cost no copy."""
        if len(rows) == self.matrix.shape[0]:
            return self
        return replace(self, matrix=self.matrix[rows])

    def enter(self, weights: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A linear model of the features, (features, k) and (k,), as one of `matrix`."""
        if self.centre is not None:
            bias = bias + self.centre @ weights
        if self.axes is not None:
            weights = self.axes.T @ weights
        return weights.astype(np.float32), bias.astype(np.float32)

    def leave(self, weights: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inverse of `enter`. The bias is float64: it may cancel large means."""
        if self.axes is not None:
            weights = (self.axes @ weights).astype(np.float32)
        shift = 0.0 if self.centre is None else self.centre @ weights
        return weights, bias.astype(np.float64) - shift
