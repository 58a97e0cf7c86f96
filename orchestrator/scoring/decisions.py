"""The rule that turns scores into decisions, and its tuning.

Per-label thresholds overfit rare labels, so a rule has three numbers for all labels together.
A tag is given when `score * difficulty ** boost / best ** relative > threshold`. `best` is the
row's highest boosted score, and a label's `difficulty` comes from its scores alone.
"""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import sparse

from labelfleet.orchestrator.scoring.cells import UNSCORED, packed, row_numbers, unpacked
from labelfleet.orchestrator.scoring.classes import class_argmax
from labelfleet.orchestrator.scoring.counts import DECISION_METRICS, Counts, known_targets
from labelfleet.orchestrator.scoring.ranking import best_cells, marked, top_k
from labelfleet.workers.errors import UserError
from labelfleet.workers.features import Matrix
from labelfleet.workers.targets import Schema, Targets

BOOSTS = (0.5, 1.0, 1.25, 1.5, 1.75)
# Without a bound, a label that cannot be predicted at all would be given to every row.
HIGHEST_DIFFICULTY = 10.0
RELATIVES = (0.0, 0.25, 0.5, 0.75)
LABEL_METRICS = ("macro_f1", "label_f1")
THRESHOLDS = 96
# A Gaussian of two thresholds' deviation.
SMOOTHING = np.exp(-(np.arange(-8, 9) ** 2) / 8)
TINY = 1e-30


@dataclass(frozen=True)
class Rule:
    threshold: float = 0.5
    boost: float = 0.0
    relative: float = 0.0
    curve: dict[str, list[float]] = field(default_factory=dict)  # the metric at each threshold
    factors: list[float] = field(default_factory=list)  # each difficulty ** boost, if boosted
    single: bool = False  # a row gets only its best tag; with a threshold of 0, it always does
    floor: float = 0.0  # no tag or class is given at a lower score, whatever the rest says

    def decide(self, scores: Matrix, schema: Schema, k: int | None = None) -> Matrix:
        """(rows, outputs) bool, sparse if `scores` is. `k` takes each row's best k instead."""
        values, outputs = packed(scores)
        if k is not None:
            check_top_k(k, schema)
            chosen = np.zeros(values.shape, bool)
            np.put_along_axis(chosen, top_k(values, k), True, 1)
        else:
            chosen = self._passing(
                packed(self.boosted(scores))[0] if self.factors else values, schema
            )
        chosen &= values >= self.floor
        if isinstance(scores, np.ndarray):
            return chosen
        return unpacked(chosen, outputs, chosen, scores.shape[1])

    def _passing(self, boosted: np.ndarray, schema: Schema) -> np.ndarray:
        if not schema.is_tags:
            return class_argmax(boosted, schema)
        best = np.maximum(boosted.max(1, keepdims=True), TINY)
        passing = np.asarray(boosted > self.threshold * best**self.relative)
        if not self.single:
            return passing
        is_best = np.arange(boosted.shape[1]) == boosted.argmax(1)[:, None]
        return is_best & passing if self.threshold else is_best

    def boosted(self, scores: Matrix) -> Matrix:
        if not self.factors:
            return scores
        factors = np.array(self.factors, np.float32)
        if isinstance(scores, np.ndarray):
            return scores * factors
        values = scores.data * factors[scores.indices]
        return sparse.csr_array((values, scores.indices, scores.indptr), scores.shape)


def check_top_k(k: int | None, schema: Schema) -> None:
    if k is not None and k < 1:
        raise UserError(f"--top-k must be at least 1, not {k}.")
    if k is not None and not schema.is_tags:
        raise UserError("--top-k is for tags; each of these targets gets exactly one class.")


def _difficulty(scores: Matrix) -> np.ndarray:
    """(outputs,) the easiest label's attainable F1 over each label's, were the scores true.

    The threshold that maximizes a label's F1 is half of that F1.
    """
    if isinstance(scores, np.ndarray):
        hits = np.cumsum(-np.sort(-scores, axis=0), axis=0)
        given = np.arange(1, len(scores) + 1, dtype=np.float32)[:, None]
        attainable = (2 * hits / (given + hits[-1])).max(0) + TINY
    else:
        by_label = sparse.csr_array(scores.T)
        labels, attainable = row_numbers(by_label), np.full(scores.shape[1], TINY)
        sums = np.cumsum(np.append(0.0, by_label.data[np.lexsort((-by_label.data, labels))]))
        starts, stops = by_label.indptr[labels], by_label.indptr[labels + 1]
        hits, given = sums[1:] - sums[starts], np.arange(1, len(sums)) - starts
        np.maximum.at(attainable, labels, 2 * hits / (given + sums[stops] - sums[starts]))
    return np.asarray(np.minimum(attainable.max() / attainable, HIGHEST_DIFFICULTY))


def tune_rule(scores: Matrix, targets: Targets, metric: str) -> Rule:
    """The rule that serves `metric` best. A metric of rankings gets the rule of samples_f1."""
    metric = metric if metric in DECISION_METRICS else "samples_f1"
    rules = [Rule()]
    if metric in LABEL_METRICS:
        difficulty = _difficulty(scores)
        rules += [Rule(boost=b, factors=(difficulty**b).tolist()) for b in BOOSTS]
    if not targets.schema.is_tags:
        decided = (rule.decide(scores, targets.schema) for rule in rules)
        return rules[np.argmax([DECISION_METRICS[metric](Counts.of(d, targets)) for d in decided])]
    if not targets.positives.nnz:
        return Rule()
    best, best_value = Rule(), -np.inf
    for rule in rules:
        candidates = _Candidates(rule.boosted(scores), targets)
        for relative in RELATIVES if len(candidates.values) else ():
            thresholds, tried = candidates.count(relative)
            values = DECISION_METRICS[metric](tried)
            # The peak of a noisy curve is mostly luck; the middle of a plateau is not.
            smooth = np.convolve(np.pad(values, 8, "edge"), SMOOTHING / SMOOTHING.sum(), "valid")
            peaks = np.flatnonzero(smooth >= smooth.max() - 1e-9)
            if smooth.max() > best_value + 1e-9:
                curve = {"threshold": thresholds.tolist(), metric: values.tolist()}
                threshold = float(thresholds[peaks[len(peaks) // 2]])
                best = replace(rule, threshold=threshold, relative=relative, curve=curve)
                best_value = smooth.max()
    return best


class _Candidates:
    """Each row's best few cells: the only ones that a sensible threshold could pass."""

    def __init__(self, scores: Matrix, targets: Targets) -> None:
        self.targets = targets
        self.true = np.diff(targets.positives.indptr)
        values, outputs = best_cells(scores, max(32, 4 * int(np.quantile(self.true, 0.95))))
        values = np.maximum(values.astype(np.float64), TINY)
        known = (outputs != UNSCORED) & ~marked(targets.unknown, outputs)
        self.rows = np.nonzero(known)[0]
        self.values, self.best = values[known], values[self.rows, 0]
        self.hits = marked(targets.positives, outputs)[known]
        # A label that is neither true nor a candidate changes no metric.
        counts = targets.counts()
        met = counts + np.bincount(outputs[known], minlength=len(counts)) > 0
        self.outputs, self.label_true = np.cumsum(met)[outputs[known]] - 1, counts[met]

    def count(self, relative: float) -> tuple[np.ndarray, Counts]:
        """Rising thresholds, and the counts that each of them gives."""
        values = self.values / self.best**relative
        ordered = np.sort(values)
        usual = self.targets.positives.nnz
        passing = np.geomspace(min(6 * usual, len(ordered)), max(1, usual / 20), THRESHOLDS)
        places = np.clip(len(ordered) - passing.round().astype(int), 0, len(ordered) - 1)
        # Midway down to the next lower score, so that a clear gap is cut in its middle.
        lower = np.searchsorted(ordered, ordered[places]) - 1
        thresholds = (ordered[places] + np.where(lower >= 0, ordered[lower], 0)) / 2
        passed = np.searchsorted(thresholds, values)

        def tally(owners: np.ndarray, size: int, cells: np.ndarray | slice) -> np.ndarray:
            bins = owners[cells] * (THRESHOLDS + 1) + passed[cells]
            table = np.bincount(bins, minlength=size * (THRESHOLDS + 1)).reshape(size, -1)
            return table[:, :0:-1].cumsum(1)[:, ::-1]

        rows, outputs = len(self.targets), len(self.label_true)
        return thresholds, Counts(
            True,
            tally(self.rows, rows, self.hits),
            tally(self.rows, rows, slice(None)),
            self.true[:, None],
            known_targets(self.targets)[:, None],
            tally(self.outputs, outputs, self.hits),
            tally(self.outputs, outputs, slice(None)),
            self.label_true[:, None],
        )
