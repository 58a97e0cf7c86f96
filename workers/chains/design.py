"""The matrices that the logistic solver multiplies by: on any device, sparse or dense."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from labelfleet.workers.errors import UserError
from labelfleet.workers.features import Matrix

SPARSE_BELOW = 0.12  # the share of non-zeros at which sparse products overtake dense ones
MAX_ROTATED = 2048  # beyond this many axes the eigenvectors cost more than they save
GRAM_ROWS = 4096
LARGEST_VALUE = 1e16  # sums of squares must fit in float32
LEADING_AXES = 16  # of sparse features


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
        self.width, self.device = matrix.shape[1], device
        self.matrix = device.put(matrix)
        self.transposed = self.matrix.T if isinstance(matrix, np.ndarray) else device.put(matrix.T)
        values = matrix.data if sparse.issparse(matrix) else matrix
        is_binary = np.array_equal(values, values != 0)
        self.squared_transposed = None if is_binary else device.put((matrix * matrix).T)

    def forward(self, weights: Any) -> Any:
        return self.matrix @ weights

    def backward(self, residuals: Any) -> Any:
        return self.transposed @ residuals

    def moments(self, row_weights: Any, hessian_sum: Any) -> tuple[Any, Any]:
        """Each column's weighted mean, and its weighted sum of squares about it: (width, k)."""
        return self._moments(self.transposed, self.squared_transposed, row_weights, hessian_sum)

    def _moments(
        self, columns: Any, squares: Any, row_weights: Any, hessian_sum: Any
    ) -> tuple[Any, Any]:
        first = columns @ row_weights
        second = first if squares is None else squares @ row_weights
        mean = first / hessian_sum
        return mean, self.device.xp.maximum(second - mean * first, 1e-6 * second)


class SplitPart(Part):
    """Sparse columns as [their leading principal components, what those leave], never formed."""

    def __init__(self, matrix: sparse.csr_array, axes: np.ndarray, device: Device) -> None:
        super().__init__(matrix, device)
        self.leading = axes.shape[1]
        self.width += self.leading
        components = (matrix @ axes).T
        self.axes = device.put(axes)
        self.components = device.put(components), device.put(components * components)

    def forward(self, weights: Any) -> Any:
        return self.matrix @ _recombine(self.axes, weights)

    def backward(self, residuals: Any) -> Any:
        return _split(self.axes, self.transposed @ residuals, self.device.xp)

    def moments(self, row_weights: Any, hessian_sum: Any) -> tuple[Any, Any]:
        mean, spread = super().moments(row_weights, hessian_sum)  # `spread` is an upper estimate
        leading = self._moments(*self.components, row_weights, hessian_sum)[1]
        xp = self.device.xp
        return _split(self.axes, mean, xp), xp.concatenate([leading, spread])


def forward(parts: Sequence[Part], weights: Any) -> Any:
    """The parts, side by side, times the leading rows of `weights`."""
    start = parts[0].width
    product = parts[0].forward(weights[:start])
    for part in parts[1:]:
        product += part.forward(weights[start : start + part.width])
        start += part.width
    return product


def _split(axes: Any, vectors: Any, xp: Any) -> Any:
    along = axes.T @ vectors
    return xp.concatenate([along, vectors - axes @ along])


def _recombine(axes: Any, weights: Any) -> Any:
    along, rest = weights[: axes.shape[1]], weights[axes.shape[1] :]
    return rest + axes @ (along - axes.T @ rest)


@dataclass(frozen=True)
class Basis:
    """Features in coordinates in which the solver converges quickly.

    Dense features are centred and turned onto their principal axes. Neither changes the L2
    penalty, so the optimum is the same, but a diagonal preconditioner now undoes correlation as
    well as scale. Sparse features stay sparse, and only their leading axes are split off.
    """

    matrix: Matrix  # (rows, columns) float32
    axes: np.ndarray | None  # (features, axes), orthonormal columns
    centre: np.ndarray  # (features,) what was subtracted

    @classmethod
    def of(cls, features: Matrix) -> "Basis":
        rows, width = features.shape
        if features.size and max(features.max(), -features.min()) > LARGEST_VALUE:
            raise UserError(
                f"A feature is beyond {LARGEST_VALUE:g}, too large for logistic regression. "
                "Scale it down, or leave it out."
            )
        if sparse.issparse(features) or np.count_nonzero(features) < SPARSE_BELOW * rows * width:
            return cls._of_sparse(sparse.csr_array(features.astype(np.float64)))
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
        return cls(matrix, axes, centre)

    @classmethod
    def _of_sparse(cls, table: sparse.csr_array) -> "Basis":
        # A column without zeros, such as a date, may vary too little for float32 until centred.
        rows, width = table.shape
        is_full = np.bincount(table.indices, minlength=width) == rows
        centre = np.bincount(table.indices, table.data, width) / rows * is_full
        table.data = (table.data - centre[table.indices]).astype(np.float32)
        return cls(table, _leading_axes(table), centre)

    def take(self, rows: np.ndarray) -> "Basis":
        """`rows` is sorted; all of them cost no copy."""
        if len(rows) == self.matrix.shape[0]:
            return self
        return replace(self, matrix=self.matrix[rows])

    def part(self, device: Device) -> Part:
        if sparse.issparse(self.matrix) and self.axes is not None:
            return SplitPart(self.matrix, self.axes, device)
        return Part(self.matrix, device)

    def enter(self, weights: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A linear model of the features, (features, k) and (k,), as one of `part`."""
        bias = bias + self.centre @ weights
        if sparse.issparse(self.matrix):
            weights = _split(self.axes, weights, np)
        elif self.axes is not None:
            weights = self.axes.T @ weights
        return weights.astype(np.float32), bias.astype(np.float32)

    def leave(self, weights: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inverse of `enter`. The bias is float64: it may cancel large means."""
        if sparse.issparse(self.matrix):
            weights = _recombine(self.axes, weights)
        elif self.axes is not None:
            weights = (self.axes @ weights).astype(np.float32)
        return weights, bias - self.centre @ weights


def _leading_axes(table: sparse.csr_array) -> np.ndarray:
    """Rough principal axes, by subspace iteration. Any orthonormal ones keep the optimum."""
    shape = (table.shape[1], min(LEADING_AXES, table.shape[1]))
    axes = np.random.default_rng(0).standard_normal(shape, np.float32)
    for _ in range(3):
        components = table @ axes
        components -= components.mean(axis=0)
        axes = np.linalg.qr(table.T @ (components / (abs(components).max() or 1)))[0]
    components = table @ axes.astype(np.float64)
    components -= components.mean(axis=0)
    return (axes @ np.linalg.eigh(components.T @ components)[1]).astype(np.float32)
