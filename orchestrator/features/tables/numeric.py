"""Columns of numbers and of dates."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pyarrow as pa

from labelfleet.orchestrator.features.tables.values import as_numbers
from labelfleet.workers.errors import UserError
from labelfleet.workers.features import BlockKind
from labelfleet.workers.tables.numbers import (
    FEWEST_AVERAGED,
    LARGEST,
    NumberScales,
    deviations,
    to_step,
)

SAMPLE_ROWS = 100_000
UNCHANGED = (0.0, 0.0, 0.0, 1.0, LARGEST)
# A column with such a spread and no long tail stays as it is, so that a base model's parameters
# mean what they do in its own library.
ORDINARY_SPREADS = (1 / 16, 1000)
LATEST_TIME = 2.0  # in deviations: later dates look like the last ones of training
DAY = 86400
CYCLE_DAYS = {"day": 1, "week": 7, "month": 56, "year": 300}  # the span it takes to learn each


@dataclass(frozen=True)
class Number:
    block: ClassVar[BlockKind] = "columns"
    width: ClassVar = 1

    name: str
    scale: tuple[float, ...] = UNCHANGED  # the fields of `NumberScales`
    fill: float = 0.0  # the output for a blank
    usual: tuple[float, ...] = ()  # a range that holds nearly all the training values
    since: str | None = None  # another column, which is subtracted

    @classmethod
    def fit(cls, table: pa.Table, name: str, always: bool, since: str | None = None) -> "Number":
        """`always` standardizes an ordinary column too."""
        known = _known(cls(name, since=since).read(table))[:, None]
        if not len(known):
            return cls(name, (0.0, 0.0, 0.0, 0.0, LARGEST), since=since)
        low, median, high = np.quantile(known, [0.02, 0.5, 0.98], axis=0, method="nearest")
        spread, scales = deviations(known, median)[1], NumberScales.fit(known)
        ordinary = ORDINARY_SPREADS[0] <= spread[0] <= ORDINARY_SPREADS[1]
        if ordinary and not (always or scales.knee[0] or abs(median[0]) > 100 * spread[0]):
            scales = NumberScales(*np.array(UNCHANGED)[:, None])
        elif not median[0]:  # zeros stay zeros, so that a sparse table stays sparse
            scales.mean[0] = 0
        values = scales.transform(known)
        fill = values.mean(0)
        if np.count_nonzero(known != median) < FEWEST_AVERAGED:
            fill = to_step(fill, values.std(0))
        usual: tuple[float, ...] = ()
        if len(known) >= FEWEST_AVERAGED and low[0] < high[0]:
            usual = (_outwards(low[0], high[0], np.floor), _outwards(high[0], low[0], np.ceil))
        return cls(name, tuple(np.ravel(scales).tolist()), float(fill[0]), usual, since)

    @property
    def has_long_tail(self) -> bool:
        return bool(self.scale[NumberScales._fields.index("knee")])

    def read(self, table: pa.Table) -> np.ndarray:
        values = read_numbers(table, self.name)
        return values - read_numbers(table, self.since) if self.since else values

    def transform(self, table: pa.Table) -> np.ndarray:
        values = self.read(table)[:, None]
        if self.scale != UNCHANGED:
            values = NumberScales(*np.array(self.scale)[:, None]).transform(values)
        return np.where(np.isnan(values), self.fill, values)


@dataclass(frozen=True)
class Blank:
    """1 where a number or a date is missing."""

    block: ClassVar[BlockKind] = "columns"
    width: ClassVar = 1

    name: str

    def transform(self, table: pa.Table) -> np.ndarray:
        return np.isnan(read_numbers(table, self.name))[:, None]


@dataclass(frozen=True)
class Cycles:
    """A date's place in each cycle: as a ramp for trees, and on a circle for the other models."""

    block: ClassVar[BlockKind] = "columns"

    name: str
    cycles: list[str]

    @classmethod
    def fit(cls, table: pa.Table, name: str) -> "Cycles":
        seconds = _known(read_numbers(table, name))
        if not len(seconds):
            return cls(name, [])
        span = np.ptp(np.quantile(seconds, [0.01, 0.99])) / DAY
        long_enough = [cycle for cycle, days in CYCLE_DAYS.items() if span >= 0.8 * days]
        return cls(name, [cycle for cycle in long_enough if np.ptp(_phase(seconds, cycle))])

    @property
    def width(self) -> int:
        return 3 * len(self.cycles)

    def transform(self, table: pa.Table) -> np.ndarray:
        seconds = read_numbers(table, self.name)
        outputs = np.zeros((len(seconds), self.width), np.float32)
        known = ~np.isnan(seconds)
        for place, cycle in enumerate(self.cycles):
            angle = 2 * np.pi * (phase := _phase(seconds[known], cycle))
            own = [2 * phase - 1, np.sin(angle), np.cos(angle)]
            outputs[known, 3 * place : 3 * place + 3] = np.transpose(own)
        return outputs


def fit_time(table: pa.Table, name: str) -> Number:
    """Later dates are expected, so it has no usual range."""
    time = Number.fit(table, name, always=True)
    return replace(time, scale=(*time.scale[:-1], LATEST_TIME), usual=())


def read_numbers(table: pa.Table, name: str) -> np.ndarray:
    try:
        values = as_numbers(table[name])
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise UserError(f"Column {name!r} must hold numbers: {error}") from None
    check_finite(f"Column {name!r}", values)
    return values


def check_finite(name: str, values: np.ndarray) -> None:
    if (abs(values) > LARGEST).any():
        raise UserError(f"{name} has an infinite number. Correct it, or leave it blank.")


def _known(values: np.ndarray) -> np.ndarray:
    known = values[~np.isnan(values)]
    if len(known) <= SAMPLE_ROWS:
        return known
    return np.random.default_rng(0).choice(known, SAMPLE_ROWS, replace=False)


def _outwards(end: float, other_end: float, rounding: np.ufunc) -> float:
    """An end of a range, rounded to one digit of its own or of the range's width."""
    width = abs(end - other_end)
    unit = 10 ** np.floor(np.log10(min(width, abs(end) or width)))
    return float(rounding(end / unit) * unit)


def _phase(seconds: np.ndarray, cycle: str) -> np.ndarray:
    """From 0 to 1. A week begins on Monday."""
    days = (seconds // DAY).astype(np.int64)
    if cycle == "day":
        return seconds / DAY - days
    if cycle == "week":
        return ((days + 3) % 7 + 0.5) / 7
    months = days.astype("datetime64[D]").astype("datetime64[M]")
    ends = (months, months + np.timedelta64(1, "M"))
    first, following = (end.astype("datetime64[D]").astype(np.int64) for end in ends)
    if cycle == "month":
        return (days - first + 0.5) / (following - first)
    return (months.astype(np.int64) % 12 + (days - first + 0.5) / (following - first)) / 12
