"""Numba's settings for the loops of this package."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from scipy import sparse

# All but the assumption that no value is infinite, since -inf marks a label that has no score.
_FAST_MATH = {"reassoc", "contract", "nsz", "arcp"}


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compiles at the first call, and caches beside the source or else in the user's cache."""

    def decorate(function: Callable[..., Any]) -> Any:
        settings: Any = dict(options, nogil=True, fastmath=_FAST_MATH, error_model="numpy")
        try:
            return numba.njit(cache=True, **settings)(function)
        except RuntimeError:  # neither folder can be written
            return numba.njit(**settings)(function)

    return decorate


def fixed(array: np.ndarray, dtype: Any) -> np.ndarray:
    """A read-only view. Numba would compile once for such arrays and once more for others."""
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view


def parts(matrix: sparse.csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows' starts, and the columns and values. Unsigned indices compile to faster code."""
    columns = fixed(matrix.indices, np.int32).view(np.uint32)
    return fixed(matrix.indptr, np.uint64), columns, fixed(matrix.data, np.float32)
