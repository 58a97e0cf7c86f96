"""The values that a sweep may give to recipe keys, and the points that it draws from them."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.config.effect import lies_under
from labelfleet.orchestrator.config.loading import parse_yaml
from labelfleet.orchestrator.workflows.sweeps.options import MOST_TRIALS
from labelfleet.workers.errors import UserError

Point = dict[str, Any]

# These decide which features are computed, and which other keys have an effect.
STRUCTURAL = (
    *("features", "pooling", "method", "head.kind", "head.blend"),
    *("clusters.strategy", "chains.inputs", "base.kind"),
)
MOST_STRUCTURES = 1000
_RANGE_KEYS = {"min", "max", "log"}
_EXPONENT = re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+")


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = False

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    def draw(self, random: np.random.Generator) -> float:
        low, high = self.low, self.high + self.is_whole
        share = random.random()
        value = low * (high / low) ** share if self.log else low + share * (high - low)
        rounded = math.floor(value) if self.is_whole else float(f"{value:.4g}")
        return min(max(rounded, self.low), self.high)


@dataclass(frozen=True)
class Space:
    axes: dict[str, list[Any] | Range]

    @property
    def ranges(self) -> list[str]:
        return [key for key, axis in self.axes.items() if isinstance(axis, Range)]

    @property
    def _values(self) -> dict[str, list[Any]]:
        """Each key's values; of a range, its ends."""
        return {k: [a.low, a.high] if isinstance(a, Range) else a for k, a in self.axes.items()}

    def grid(self, seed: int) -> Iterator[Point]:
        """Shuffled: were the values tried from worst to best, none would be stopped early."""
        if self.ranges:
            raise UserError(f"A grid needs a list for {self.ranges[0]}; use --search random.")
        if (size := math.prod(map(len, self._values.values()))) > MOST_TRIALS:
            raise UserError(
                f"The grid has {size:,} points, past the limit of {MOST_TRIALS:,}; "
                "use --search random."
            )
        points = list(_product(self._values))
        return (points[index] for index in np.random.default_rng(seed).permutation(len(points)))

    def draws(self, seed: int) -> Iterator[Point]:
        random = np.random.default_rng(seed)
        while True:
            yield {
                key: a.draw(random) if isinstance(a, Range) else a[random.integers(len(a))]
                for key, a in self.axes.items()
            }

    def probes(self) -> Iterator[Point]:
        """A few points that have every structure, each with every value of every other key."""
        structural = {k: v for k, v in self._values.items() if _is_structural(k)}
        others = {k: v for k, v in self._values.items() if k not in structural}
        if (count := math.prod(map(len, structural.values()))) > MOST_STRUCTURES:
            raise UserError(
                f"{', '.join(structural)} make {count:,} combinations, past the limit of "
                f"{MOST_STRUCTURES:,}; list fewer values."
            )
        for structure in _product(structural):
            for turn in range(max(map(len, others.values()), default=1)):
                yield structure | {k: values[turn % len(values)] for k, values in others.items()}


def _product(axes: dict[str, list[Any]]) -> Iterator[Point]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _is_structural(key: str) -> bool:
    return any(lies_under(key, section) for section in STRUCTURAL)


def read_space(source: storage.Location | Mapping[str, Any]) -> Space:
    """From a YAML file or a mapping: recipe keys, each with a list, a range or one value."""
    origin, content = "The space", source
    if not isinstance(source, Mapping):
        if not storage.is_file(source):
            raise UserError(f"--space {source}: there is no such file.")
        origin, content = str(source), parse_yaml(storage.read_bytes(source), str(source))
    if not isinstance(content, Mapping) or not content:
        raise UserError(f"{origin} must hold keys with values, such as `chains.count: [5, 10]`.")
    axes: dict[str, list[Any] | Range] = {}
    for key, value in _leaves(content, ""):
        if key in axes:
            raise UserError(f"{origin}: the key {key} stands twice.")
        axes[key] = _axis(f"{origin}: {key}", value)
        if isinstance(axes[key], Range) and _is_structural(key):
            raise UserError(f"{origin}: {key} takes no range; list its values, as in [16, 32].")
    return Space(axes)


def _leaves(content: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in content.items():
        if isinstance(value, Mapping) and value and not _RANGE_KEYS & set(value):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _axis(place: str, value: Any) -> list[Any] | Range:
    if not isinstance(value, Mapping):
        listed = value if isinstance(value, list | tuple | range | np.ndarray) else [value]
        if not len(listed):
            raise UserError(f"{place} has no values; list at least one.")
        return [_plain(one) for one in listed]
    low, high, log = _plain(value.get("min")), _plain(value.get("max")), value.get("log", False)
    numbers = all(type(end) in (int, float) and math.isfinite(end) for end in (low, high))
    if not numbers or set(value) - _RANGE_KEYS or not isinstance(log, bool):
        raise UserError(f"{place}: write a range as {{min: 0.1, max: 0.5}}, or add `log: true`.")
    if low >= high or (log and low <= 0):
        raise UserError(f"{place}: min must be less than max, and above 0 with `log: true`.")
    return Range(low, high, log)


def _plain(value: Any) -> Any:
    if isinstance(value, str) and _EXPONENT.fullmatch(value):  # YAML reads 1e-3 as text
        return float(value)
    if isinstance(value, tuple):  # as it will come back from a trial's file
        return list(value)
    return value.item() if isinstance(value, np.generic) else value
