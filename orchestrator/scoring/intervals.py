"""95% intervals by the jackknife: how far each metric moves when one group of rows is left out.

Every metric is built from sums over rows or cells, so all groups are left out in one pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
from scipy import sparse, special

from labelfleet.orchestrator.scoring.cells import row_numbers
from labelfleet.orchestrator.scoring.counts import DECISION_METRICS, Counts, ratio
from labelfleet.orchestrator.scoring.metrics import ROW_RANKINGS, Evaluation
from labelfleet.orchestrator.scoring.outcomes import Outcomes

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Spread:
    """A figure's variance from the choice of rows, and how well that variance is known."""

    variance: float
    degrees: float  # of freedom
    groups: int

    @classmethod
    def of(cls, left_out: np.ndarray) -> "Spread":
        """From (groups,) values of the figure, each without one group."""
        size, squares = len(left_out), np.square(left_out - left_out.mean())
        total, unevenness = squares.sum(), size * squares.var()
        # Satterthwaite's rule: a variance that rests on a few groups is itself unsure.
        degrees = min(size - 1, 2 * total**2 / unevenness) if unevenness else size - 1
        return cls(float(total * (size - 1) / size), float(degrees), size)

    @classmethod
    def of_mean(cls, parts: Sequence["Spread"]) -> "Spread":
        """Of the mean of figures from separate rows."""
        variance = sum(part.variance for part in parts) / len(parts) ** 2
        return cls(variance, sum(p.degrees for p in parts), sum(p.groups for p in parts))

    @property
    def quantile(self) -> float:
        return float(special.stdtrit(self.degrees, (1 + CONFIDENCE) / 2))

    def around_share(self, value: float) -> list[float]:
        """Wilson's interval, which stays inside 0 to 1 and keeps a width at both ends."""
        if not self.degrees:
            return [0.0, 1.0]
        inside = value * (1 - value)
        pull = self.quantile**2 * (self.variance / inside if inside > 1e-12 else 1 / self.groups)
        middle, half = value + pull / 2, (pull * max(inside, 0) + pull**2 / 4) ** 0.5
        low, high = (middle - half) / (1 + pull), (middle + half) / (1 + pull)
        return [min(value, max(low, 0.0)), max(value, min(high, 1.0))]


def intervals(metrics: dict[str, float], left_out: dict[str, np.ndarray]) -> dict[str, list[float]]:
    """[low, high] for each metric. `left_out` comes from `jackknife`."""
    return {name: Spread.of(left_out[name]).around_share(value) for name, value in metrics.items()}


def difference_interval(value: float, new: np.ndarray, old: np.ndarray) -> list[float]:
    """Around the difference of two figures of the same rows, given each one's `jackknife`."""
    spread = Spread.of(new - old)
    if not spread.degrees:
        return [-1.0, 1.0]
    # One imagined group that differs keeps a handful of differences from looking certain.
    half = spread.quantile * (spread.variance + Spread.of(old).variance / spread.groups) ** 0.5
    return [max(value - half, -1.0), min(value + half, 1.0)]


def jackknife(found: Evaluation, groups: np.ndarray) -> dict[str, np.ndarray]:
    """(groups,) each metric without each group. `groups` has a number for each row."""
    outcomes, groups = found.outcomes, np.unique(groups, return_inverse=True)[1]
    assert outcomes is not None
    by_row = {
        name: ratio(*(values.sum() - np.bincount(groups, values) for values in pair))
        for name, pair in _row_sums(outcomes).items()
    }
    return by_row | _label_metrics(outcomes, groups)


def _row_sums(outcomes: Outcomes) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For the metrics that are a ratio of two sums over rows, each row's two terms."""
    counts, by_row = outcomes.counts, outcomes.by_row
    known = counts.row_known > 0
    weights = dict.fromkeys(("samples_f1", "precision", "recall"), known)
    weights |= {"exact_match": known, "sub_exact_match": known, "imageclef_f1": counts.row_true > 0}
    weights |= {"micro_f1": counts.row_predicted + counts.row_true}
    weights |= {"hamming_score": counts.row_known}
    # With the rows on the trailing axis, each metric gives the value of every row alone.
    alone = Counts(counts.is_tags, *(getattr(counts, f.name)[None] for f in fields(counts)[1:]))
    sums = {name: (DECISION_METRICS[name](alone) * own, own) for name, own in weights.items()}
    sums |= {name: (by_row[name] * known, known) for name in ROW_RANKINGS}
    return sums | {"psp_at_5": (by_row["gained"], by_row["attainable"])}


def _label_metrics(outcomes: Outcomes, groups: np.ndarray) -> dict[str, np.ndarray]:
    cells = _Cells(outcomes, groups)
    true, given = cells.sums(cells.true), cells.sums(cells.given)
    hits = cells.sums(cells.true & cells.given)
    precision, recall = cells.label_mean(hits, given, true), cells.label_mean(hits, true, true)
    wins, precisions, ranked = _ranking_terms(cells, outcomes)
    return {
        "macro_f1": cells.label_mean(2 * hits, true + given, true + given),
        "label_f1": ratio(2 * precision * recall, precision + recall),
        "auroc": cells.label_mean(cells.sums(wins), true, cells.sums(ranked)),
        "map": cells.label_mean(cells.sums(precisions), true, true),
    }


class _Cells:
    """The stored cells, and sums over those that share a group and a label: a *pair*."""

    def __init__(self, outcomes: Outcomes, groups: np.ndarray) -> None:
        stored, width = outcomes.scores, outcomes.scores.shape[1]
        keys = _keys(stored)
        self.labels, self.scores = stored.indices, stored.data
        self.true, self.given = np.zeros((2, len(keys)), bool)
        self.true[np.searchsorted(keys, _keys(outcomes.truth.positives))] = True
        self.given[np.searchsorted(keys, _keys(outcomes.decisions))] = True
        self.n_groups, self.n_labels = int(groups.max()) + 1, width
        self.pairs, self.pair_groups, self.pair_labels = None, groups[keys // width], self.labels
        if self.n_groups < len(groups):
            pairs, self.pairs = np.unique(self.pair_groups * width + self.labels, False, True)
            self.pair_groups, self.pair_labels = np.divmod(pairs, width)

    def sums(self, values: np.ndarray) -> np.ndarray:
        return values.astype(float) if self.pairs is None else np.bincount(self.pairs, values)

    def label_mean(self, above: np.ndarray, below: np.ndarray, counted: np.ndarray) -> np.ndarray:
        """(groups,) the mean of sum(above) / sum(below) over labels with any `counted` left."""
        moving = np.flatnonzero((above != 0) | (below != 0) | (counted != 0))
        labels, groups = self.pair_labels[moving], self.pair_groups[moving]
        terms = [values[moving] for values in (above, below, counted)]
        whole = [np.bincount(labels, values, self.n_labels) for values in terms]
        left = [total[labels] - values for total, values in zip(whole, terms, strict=True)]
        counts, counts_left = whole[2] > 0, left[2] > 0
        values = ratio(whole[0], whole[1]) * counts
        change = ratio(left[0], left[1]) * counts_left - values[labels]
        return ratio(
            values.sum() + np.bincount(groups, change, self.n_groups),
            counts.sum() - np.bincount(groups, counts[labels] & ~counts_left, self.n_groups),
        )


def _keys(matrix: sparse.csr_array) -> np.ndarray:
    return np.asarray(row_numbers(matrix) * matrix.shape[1] + matrix.indices)


def _ranking_terms(cells: _Cells, outcomes: Outcomes) -> tuple[np.ndarray, ...]:
    """What each cell adds to its label's summed wins and summed precisions, and who has an AUROC.

    A cell also moves the precision of every true cell below it. Those effects are centred in each
    label, so that the terms still sum to the label's own figure.
    """
    bits = np.abs(cells.scores, dtype=np.float32).view(np.int32)
    order = np.argsort((cells.labels.astype(np.int64) << 32) | bits)  # lowest score first
    labels, true = cells.labels[order], cells.true[order]
    false_above = np.zeros(len(order))
    false_above[cells.true] = outcomes.false_above
    false_above = false_above[order]
    truth, sizes = outcomes.truth, np.bincount(labels, minlength=cells.n_labels)

    def below(values: np.ndarray) -> np.ndarray:
        sums = np.cumsum(values) - values
        return np.asarray(sums - sums[(np.cumsum(sizes) - sizes)[labels]])

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(labels, values, cells.n_labels)[labels]

    blanks = np.bincount(truth.unknown.indices, minlength=len(truth.schema.names))
    positives = truth.counts()[labels]
    negatives = (len(truth) - blanks)[truth.schema.owners][labels] - positives
    true_below = below(true.astype(float))
    wins = true * ratio(negatives - false_above, negatives)
    lost = ~true * ratio(ratio(total(false_above), negatives) - true_below, negatives - 1)
    rank = positives - true_below + false_above
    precision = true * ratio(positives - true_below, rank)
    raised = below(true * ratio(1 - precision, rank - 1))
    moved = np.where(true, raised, -below(ratio(precision, rank - 1)))
    # The order of two cells is counted from both sides, which matters where true cells are few.
    once = np.sqrt((positives - 1).clip(0) / (positives + 3))
    lost, moved = once * lost, once * moved
    terms = np.empty((3, len(order)))
    terms[0, order] = wins + lost - true * ratio(total(lost), positives)
    terms[1, order] = precision + moved - true * ratio(total(moved), positives)
    terms[2, order] = true & (negatives > 0)
    return tuple(terms)
