"""Standardizing columns of numbers, whatever their unit, offset, skew or outliers."""

from typing import NamedTuple

import numpy as np

LARGEST = float(np.finfo(np.float32).max)
# A root mean square of so many median deviations marks a heavy tail. A normal column has 1.5.
HEAVY_TAIL = 2.5
MOST_DEVIATIONS = 12  # a compressed column is clipped so many median deviations from its median
FEWEST_AVERAGED = 20  # the mean and deviation of fewer values could give one away, and are rounded


class NumberScales(NamedTuple):
    """Each field is (columns,) float64, rounded or averaged so that none is the value of a row."""

    origin: np.ndarray
    knee: np.ndarray  # values are logarithmic from so far from the origin; 0 keeps them linear
    mean: np.ndarray
    factor: np.ndarray
    limit: np.ndarray  # of the result's size

    @classmethod
    def fit(cls, sample: np.ndarray) -> "NumberScales":
        """From (rows, columns) finite numbers."""
        ordered = np.sort(np.asarray(sample.T, np.float64, order="C"))
        low, median, high = (ordered[:, int(q * len(sample))] for q in (0.1, 0.5, 0.9))
        typical, spread = deviations(ordered.T, median)
        heavy = spread > HEAVY_TAIL * typical
        # Amounts that crowd against zero become logarithms; other columns lose only their tails.
        skewed = (low >= 0) & (high - median > 2 * (median - low)) & (median < 4 * typical)
        origin = np.where(heavy & skewed, 0, to_step(median, typical))
        knee = np.where(skewed, np.maximum(low, typical / 20), 3 * typical)
        knee = np.where(heavy, to_step(knee, knee), 0)
        ones = np.ones(len(knee))
        values = cls(origin, knee, 0 * ones, ones, np.inf * ones).transform(ordered.T)
        middle, reach = values[len(values) // 2].copy(), np.inf * ones
        reach[heavy] = MOST_DEVIATIONS * deviations(values[:, heavy], middle[heavy])[0]
        np.clip(values, middle - reach, middle + reach, out=values)
        mean, deviation = values.mean(0), np.where(typical > 0, values.std(0), 0)
        factor = np.divide(1, deviation, out=0 * ones, where=deviation > 0)
        limit = LARGEST * ones
        limit[heavy] = np.ceil(((reach + abs(mean - middle))[heavy]) * factor[heavy])
        few = np.count_nonzero(median != ordered.T, axis=0) < FEWEST_AVERAGED
        mean[few], factor[few] = to_step(mean, deviation)[few], to_step(factor, factor)[few]
        return cls(origin, knee, mean, factor, limit)

    def transform(self, values: np.ndarray) -> np.ndarray:
        """(rows, columns) float64."""
        values, heavy = values - self.origin, np.flatnonzero(self.knee)
        values[:, heavy] = np.arcsinh(values[:, heavy] / self.knee[heavy])
        values -= self.mean
        values *= self.factor
        return np.clip(values, -self.limit, self.limit, out=values)


def deviations(sample: np.ndarray, median: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The median and the root mean square distance from `median`, of the values that differ."""
    distances = np.sort(abs(sample - median).T)
    count, rows = np.count_nonzero(distances, axis=1), len(sample)
    typical = distances[np.arange(len(count)), rows - 1 - count // 2]
    return typical, np.sqrt(np.einsum("cr,cr->c", distances, distances) / np.maximum(count, 1))


def to_step(values: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Rounded to the largest power of ten within `step`; 0 where `step` is 0."""
    unit = 10.0 ** np.floor(np.log10(np.where(step > 0, step, 1)))
    return np.where(step > 0, np.round(values / unit) * unit, 0)
