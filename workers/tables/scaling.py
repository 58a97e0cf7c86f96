"""A table's features to a common scale, by each column's kind and never by the matrix's storage.

*Numbers* are standardized. *Counts* (flags, categories, words) keep their zeros, and are divided by
about their largest value, since standardizing would make the rarest of them the loudest.
"""

import numpy as np
from scipy import sparse

from labelfleet.workers.features import Features, Matrix
from labelfleet.workers.tables.numbers import NumberScales, deviations

Arrays = dict[str, np.ndarray]

SAMPLE_ROWS = 8192
SPARSE_SAMPLE_ROWS = 2**17  # enough to meet nearly every word
# A feature that hardly varies in training must not dominate a later row in which it does.
LARGEST_DEVIATION = 10.0
COUNT_FACTOR = 2**0.5  # two rows of different categories then lie as far apart as two deviations
DENSE_SHARE = 0.2
BAG_FROM = 8  # rows with so many counts are bags of words, whose lengths say little


def sample_rows(features: Features, rows: np.ndarray, seed: int) -> Matrix:
    """Some of `rows`, in random order."""
    most = SPARSE_SAMPLE_ROWS if features.is_sparse else SAMPLE_ROWS
    return features.take(np.random.default_rng(seed).permutation(rows)[:most])


def fit_columns(sample: Matrix, is_text: np.ndarray) -> Arrays:
    """Statistics for `scale_columns` and `scale_rows`. `is_text` marks columns of TF-IDF."""
    rows, width = sample.shape
    filled, largest = _by_column((sample != 0).sum(0)), _by_column(abs(sample).max(0))
    graded = (filled > _by_column((sample == 1).sum(0))) & ~is_text
    is_number = graded
    if filled[graded].sum() < DENSE_SHARE * rows * graded.sum():
        signed = (_by_column((sample < 0).sum(0)) > 0) & (filled > DENSE_SHARE * rows)
        is_number = graded & (signed | (filled > 0.9 * rows))
    numbers, counts = np.flatnonzero(is_number), ~is_number & (filled > 0)
    scales = NumberScales.fit(_dense_columns(sample[:SAMPLE_ROWS], numbers))
    scales = scales._replace(limit=np.minimum(scales.limit, LARGEST_DEVIATION))
    factor = np.zeros(width)
    factor[counts] = COUNT_FACTOR * 2 ** -np.ceil(np.log2(largest[counts], dtype=np.float64))
    factor[is_text] = COUNT_FACTOR
    statistics = _statistics(sample, numbers, scales, factor)
    squared_length = float(np.sum(_times(sample, factor) ** 2)) / rows
    are_words = not len(numbers) or filled[counts].sum() >= BAG_FROM * rows
    is_bag = are_words and filled[counts].sum() < DENSE_SHARE * rows * counts.sum()
    total = np.count_nonzero(scales.factor) + squared_length
    return statistics | {
        "length": np.array(squared_length**0.5 * is_bag),  # of each row's counts; 0 leaves it
        "total": np.array(total or 1.0),
    }


def fit_extremes(sample: Matrix) -> Arrays:
    """For `scale_columns`, to change only the columns that float32 or a solver would lose."""
    filled = _by_column((sample != 0).sum(0))
    full = np.flatnonzero(filled > DENSE_SHARE * sample.shape[0])
    values = _dense_columns(sample[:SAMPLE_ROWS], full).astype(np.float64)
    median = np.median(values, axis=0)
    typical, spread = deviations(values, median)
    rescaled = (typical > 0) & ((spread < 1e-3) | (spread > 1e9) | (spread > 1e4 * typical))
    chosen = rescaled | (abs(median) > 1e4 * np.where(typical > 0, typical, 1))
    if not chosen.any():
        return {}
    scales, shifted = NumberScales.fit(values[:, chosen]), ~rescaled[chosen]
    shifted &= typical[chosen] > 0
    scales.knee[shifted], scales.mean[shifted] = 0, 0
    scales.factor[shifted], scales.limit[shifted] = 1, np.inf
    factor = np.ones(sample.shape[1])
    factor[full[chosen]] = 0
    return _statistics(sample, full[chosen], scales, factor)


def scale_columns(statistics: Arrays, block: Matrix) -> Matrix:
    """float32, stored as the training rows were."""
    return _scale(statistics, block, length=0.0, total=1.0)


def scale_rows(statistics: Arrays, block: Matrix) -> Matrix:
    """As `scale_columns`, and so that rows have a length of about 1."""
    # Statistics of format 1 hold only `factor`, and make every row's length 1.
    length, total = (float(statistics.get(key, 1.0)) for key in ("length", "total"))
    return _scale(statistics, block, length, total)


def _statistics(
    sample: Matrix, numbers: np.ndarray, scales: NumberScales, factor: np.ndarray
) -> Arrays:
    own = {"numbers": numbers, "scales": np.array(scales), "factor": factor}
    return own | {"is_sparse": np.array(sparse.issparse(sample))}


def _scale(statistics: Arrays, block: Matrix, length: float, total: float) -> Matrix:
    block = block.astype(np.float32) if block.dtype == np.float16 else block
    if statistics.get("is_sparse", True):
        block = sparse.csr_array(block)
    elif not isinstance(block, np.ndarray):
        block = block.toarray()
    numbers = statistics.get("numbers", np.zeros(0, int))
    result = _times(block, statistics["factor"] * total**-0.5)
    if length:
        lengths = np.sqrt(_by_column((result**2).sum(1)))
        shrink = length * total**-0.5 / np.maximum(lengths, 1e-12)
        if isinstance(result, np.ndarray):
            result *= shrink[:, None]
        else:
            result.data *= np.repeat(shrink, np.diff(result.indptr))
    if not len(numbers):
        return result
    values = NumberScales(*statistics["scales"]).transform(_dense_columns(block, numbers))
    values = (values * total**-0.5).astype(np.float32)
    if isinstance(result, np.ndarray):
        result[:, numbers] = values
        return result
    starts = np.arange(len(values) + 1, dtype=result.indptr.dtype) * len(numbers)
    places = np.tile(numbers.astype(result.indices.dtype), len(values))
    return result + sparse.csr_array((values.ravel(), places, starts), result.shape)


def _times(block: Matrix, factor: np.ndarray) -> Matrix:
    """A new float32 matrix, whose squares are finite."""
    if isinstance(block, np.ndarray):
        return np.clip(block * factor, -1e15, 1e15).astype(np.float32)
    values = _times(block.data, factor[block.indices])
    return sparse.csr_array((values, block.indices.copy(), block.indptr.copy()), block.shape)


def _dense_columns(block: Matrix, columns: np.ndarray) -> np.ndarray:
    return block[:, columns] if isinstance(block, np.ndarray) else block[:, columns].toarray()


def _by_column(reduced: Matrix) -> np.ndarray:
    return np.ravel(reduced if isinstance(reduced, np.ndarray) else reduced.toarray())
