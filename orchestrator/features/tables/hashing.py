"""64-bit hashes of texts and rows, equal in every process and file format."""

import hashlib
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.features.tables.values import as_numbers, is_categorical
from labelfleet.workers.features import Matrix

BLOCK_CELLS = 2**20


def hash_texts(texts: Iterable[str]) -> np.ndarray:
    digests = (hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts)
    return np.frombuffer(b"".join(digests), "<u8")


def combine(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A hash of each pair of uint64, by SplitMix64's finalizer."""
    mixed = first * np.uint64(0x9E3779B97F4A7C15) + second
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed ^ mixed >> np.uint64(31)


def matrix_digests(matrix: Matrix) -> np.ndarray:
    """(rows,) uint64, equal for rows with the same numbers, whether stored dense or sparse."""
    if not isinstance(matrix, np.ndarray):
        sums = np.cumsum(np.append(np.uint64(0), _hash_numbers(matrix.data, matrix.indices)))
        return np.diff(sums[matrix.indptr])
    step, places = max(1, BLOCK_CELLS // matrix.shape[1]), np.arange(matrix.shape[1])
    blocks = (matrix[start : start + step] for start in range(0, len(matrix), step))
    return np.concatenate([_hash_numbers(block, places).sum(1) for block in blocks])


def table_digests(table: pa.Table | Matrix) -> np.ndarray:
    """As `matrix_digests`, from the values of a table whose columns are in the run's order."""
    if not isinstance(table, pa.Table):
        return matrix_digests(table)
    digests = np.zeros(table.num_rows, np.uint64)
    for place, column in enumerate(table.columns):
        if is_categorical(column):
            coded = cells.Coded.of_categories(column)
            own = hash_texts(" ".join(value.split()) for value in coded.values)
            digests += combine(own, np.array([place], np.uint64))[coded.codes]
        else:
            digests += _hash_numbers(as_numbers(column), np.array([place]))
    return digests


def _hash_numbers(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Zero for a zero. A file may hold 0.1 in 32 bits or 64, so small numbers are cut to 32."""
    values = values.astype(np.float64)
    with np.errstate(over="ignore"):
        values = np.where(abs(values) < 2**24, values.astype(np.float32), values)
    # Parsers of decimal text differ in the last bits.
    bits = (np.where(np.isnan(values), np.inf, values).view(np.uint64) + np.uint64(4)) >> 3
    return combine(bits, combine(places.astype(np.uint64), np.ones(1, np.uint64))) * (values != 0)
