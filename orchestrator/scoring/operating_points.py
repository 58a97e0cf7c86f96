"""Precision and recall at each threshold, and the threshold that meets a demand on one of them."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from labelfleet.orchestrator.scoring.cells import at
from labelfleet.orchestrator.scoring.counts import Counts, known_cells, ratio
from labelfleet.orchestrator.scoring.decisions import Rule
from labelfleet.workers.errors import UserError
from labelfleet.workers.features import Matrix
from labelfleet.workers.targets import Schema, Targets

POINTS = 200
FEWEST_GIVEN = 20  # the precision of fewer labels is mostly luck


def with_threshold(rule: Rule, schema: Schema, threshold: float) -> Rule:
    """A rule that gives the tags, or the likeliest classes, that score at least `threshold`."""
    if schema.is_tags:
        return Rule(0.0, single=rule.single, floor=threshold)
    return Rule(floor=threshold)


@dataclass(frozen=True)
class Curve:
    """Counts over all labels together, at rising thresholds."""

    thresholds: list[float]
    given: list[int]
    right: list[int]
    true: int

    @classmethod
    def of(cls, scores: Matrix, truth: Targets, rule: Rule, schema: Schema) -> "Curve | None":
        """`truth` may have more tags, after those of `schema`. None if no label is ever right."""
        own = truth.select(np.arange(len(schema.names)))
        if schema.is_tags and not rule.single:
            offered = scores.ravel() if isinstance(scores, np.ndarray) else scores.data
            blank, right = at(scores, *own.unknown.nonzero()), at(scores, *own.positives.nonzero())
        else:
            best = sparse.csr_array(with_threshold(rule, schema, 0).decide(scores, schema))
            cells = known_cells(best, own).nonzero()
            offered = at(scores, *cells)
            blank, right = offered[:0], offered[at(own.positives, *cells)]
        right = -np.sort(-right[right > 0])
        if not len(right):
            return None
        ranks = np.r_[np.linspace(1, len(right), POINTS), np.geomspace(1, len(right), POINTS // 4)]
        # Each is rounded down, so that it still admits the score that it comes from.
        thresholds = sorted({float(f"{x * 0.999995:.6g}") for x in right[ranks.astype(int) - 1]})

        def passing(values: np.ndarray) -> np.ndarray:
            ordered = np.sort(values[values >= thresholds[0]])
            return len(ordered) - np.searchsorted(ordered, np.array(thresholds, values.dtype))

        given = passing(offered) - passing(blank)
        return cls(thresholds, given.tolist(), passing(right).tolist(), int(truth.positives.nnz))

    @property
    def precision(self) -> np.ndarray:
        return ratio(np.array(self.right), np.array(self.given))

    @property
    def recall(self) -> np.ndarray:
        return np.array(self.right) / self.true

    @property
    def steady(self) -> np.ndarray:
        """The points that give enough labels for their precision to be believed."""
        return np.array(self.given) >= min(FEWEST_GIVEN, self.given[0], self.true / 2)

    def for_precision(self, least: float) -> int:
        """The point that gives most labels at this precision."""
        precision = self.precision * self.steady
        if precision.max() < least:
            raise self._refusal("--min-precision", least, precision)
        return int(np.argmax(precision >= least))

    def for_recall(self, least: float) -> int:
        """The most precise point with this recall."""
        if self.recall[0] < least:
            raise self._refusal("--min-recall", least, self.recall)
        return int(np.argmax(self.precision * (self.recall >= least)))

    def _refusal(self, flag: str, least: float, values: np.ndarray) -> UserError:
        best = int(values.argmax())
        return UserError(
            f"No threshold reaches {flag} {least:g} on the run's held-out rows. The best is "
            f"{flag} {np.floor(values[best] * 1000) / 1000:g}, which has {self.describe(best)}."
        )

    def describe(self, point: int) -> str:
        return f"precision {self.precision[point]:.3f} and recall {self.recall[point]:.3f}"


def operating_figures(counts: Counts) -> dict[str, float]:
    """Over all labels together. `answered` is the share of rows with a tag, or of targets."""
    hits, given, true = (n.sum() for n in (counts.row_hits, counts.row_predicted, counts.row_true))
    answered = counts.row_mean(counts.row_predicted > 0) if counts.is_tags else ratio(given, true)
    return {
        "micro_precision": float(ratio(hits, given)),
        "micro_recall": float(ratio(hits, true)),
        "answered": float(answered),
    }
