"""Charts as SVG paths. A plotting library would take longer to import than a small run takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

LEFT, RIGHT, TOP, BOTTOM = 46, 346, 8, 178  # the plot, inside a picture of 360 x 216
MOST_TICKS = 6


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: Sequence[float]
    logarithmic: bool = False

    @classmethod
    def linear(cls, title: str, high: float, whole: bool = False) -> "Axis":
        """From zero to the first round number that is at least `high`."""
        rough = max(high / (MOST_TICKS - 1), 1 if whole else 1e-6)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * m for m in (1, 2, 5, 10) if power * m >= rough * (1 - 1e-9))
        ticks = [step * n for n in range(max(1, math.ceil(high / step - 1e-9)) + 1)]
        return cls(title, 0, ticks[-1], ticks)

    @classmethod
    def of_counts(cls, title: str, counts: np.ndarray) -> "Axis":
        """Logarithmic, around `counts`, which are at least 1."""
        low, high = counts.min() / 1.3, counts.max() * 1.3
        steps = (1, 2, 5) if high / low < 150 else (1,)
        ticks = [m * 10**power for power in range(10) for m in steps]
        return cls(title, low, high, [tick for tick in ticks if low <= tick <= high], True)

    def place(self, values: ArrayLike, start: int, stop: int) -> np.ndarray:
        scale = np.log if self.logarithmic else np.asarray
        low, high = scale(self.low), scale(self.high)
        shares = np.clip((scale(np.asarray(values, float)) - low) / (high - low), 0, 1)
        return np.round(start + shares * (stop - start), 1)


@dataclass(frozen=True)
class Series:
    shape: Literal["line", "dots", "bars"]
    xs: ArrayLike
    ys: ArrayLike
    style: str = "first"  # CSS classes
    name: str = ""  # for the legend


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    x: Axis
    y: Axis
    series: list[Series]

    box = (LEFT, RIGHT, TOP, BOTTOM)

    @property
    def x_ticks(self) -> list[tuple[float, str]]:
        return [(float(self.x.place(t, LEFT, RIGHT)), f"{t:,g}") for t in self.x.ticks]

    @property
    def y_ticks(self) -> list[tuple[float, str]]:
        return [(float(self.y.place(t, BOTTOM, TOP)), f"{t:,g}") for t in self.y.ticks]

    @property
    def legend(self) -> dict[str, str]:
        return {series.name: series.style for series in self.series if series.name}

    def path(self, series: Series) -> str:
        xs, ys = self.x.place(series.xs, LEFT, RIGHT), self.y.place(series.ys, BOTTOM, TOP)
        points = np.column_stack([xs, ys])
        points = points[np.isfinite(points).all(1)]
        if series.shape == "dots":  # thousands of labels fall on the same few pixels
            return "".join(f"M{x:g} {y:g}h0" for x, y in np.unique(points.round(), axis=0))
        if series.shape == "bars":
            width = 0.8 * (RIGHT - LEFT) / (self.x.high - self.x.low)
            return "".join(
                f"M{x - width / 2:.1f} {BOTTOM}V{y:g}h{width:.1f}V{BOTTOM}z" for x, y in points
            )
        return "".join(f"{'L' if i else 'M'}{x:g} {y:g}h0" for i, (x, y) in enumerate(points))


def bar_chart(
    title: str, note: str, across: str, up: str, values: Sequence[float], whole: bool = False
) -> Chart:
    """Bars numbered from 1."""
    count = len(values)
    ticks = [tick for tick in Axis.linear("", count, whole=True).ticks if 1 <= tick <= count]
    bars = Series("bars", np.arange(1, count + 1), values)
    x = Axis(across, 0.5, count + 0.5, ticks)
    return Chart(title, note, x, Axis.linear(up, max(values), whole), [bars])
