"""Paired differences between two models that were measured on the same rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from labelfleet.orchestrator.scoring.intervals import difference_interval

BETTER, WORSE, WITHIN_CHANCE = "better", "worse", "within chance"
LISTED_LABELS = 10


@dataclass(frozen=True)
class Contender:
    name: str
    metrics: dict[str, float]
    left_out: dict[str, np.ndarray]  # from `intervals.jackknife`, with the same groups for all
    labels: dict[str, tuple[int, float]]  # the true rows and the F1 of each label that has any


@dataclass(frozen=True)
class Difference:
    """`run` minus `against`."""

    run: str
    against: str
    differences: dict[str, float]
    intervals: dict[str, list[float]]
    verdicts: dict[str, str]
    gained: list[dict[str, Any]]
    lost: list[dict[str, Any]]

    @classmethod
    def of(cls, new: Contender, old: Contender) -> "Difference":
        differences, intervals, verdicts = {}, {}, {}
        for name, value in new.metrics.items():
            differences[name] = value - old.metrics[name]
            left_out = (new.left_out[name], old.left_out[name])
            low, high = intervals[name] = difference_interval(differences[name], *left_out)
            verdicts[name] = BETTER if low > 1e-9 else WORSE if high < -1e-9 else WITHIN_CHANCE
        before, after = old.labels, new.labels
        # One row can swing a rare label's F1 from 0 to 1, so a change counts more with more rows.
        weighted = {key: (after[key][1] - f1) * rows**0.5 for key, (rows, f1) in before.items()}

        def listed(sign: int) -> list[dict[str, Any]]:
            moved = [key for key, change in weighted.items() if sign * change > 0]
            return [
                {
                    "label": key,
                    "rows": before[key][0],
                    "f1_before": before[key][1],
                    "f1_after": after[key][1],
                }
                for key in sorted(moved, key=lambda key: -sign * weighted[key])[:LISTED_LABELS]
            ]

        return cls(new.name, old.name, differences, intervals, verdicts, listed(1), listed(-1))

    def in_words(self, metric: str) -> str:
        low, high = self.intervals[metric]
        size = f"{self.differences[metric]:+.3f} in {metric} ({low:+.3f} to {high:+.3f})"
        if self.verdicts[metric] == WITHIN_CHANCE:
            return f"{self.run} differs from {self.against} by {size}, which is within chance."
        return f"{self.run} is {self.verdicts[metric]} than {self.against}, beyond chance: {size}."
