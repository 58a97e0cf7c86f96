"""The rule that turns scores into decisions, and its tuning.

Per-label thresholds overfit rare labels, so a rule has three numbers for all labels together.
A tag is given when `score * rarity ** boost / best ** relative > threshold`, where `rarity` is
the commonest label's count over this label's, and `best` is the row's highest boosted score.
"""

from dataclasses import dataclass, field

import numpy as np
from scipy.ndimage import gaussian_filter1d

from orchestrator.scoring.classes import class_argmax
from orchestrator.scoring.counts import DECISION_METRICS, Counts, known_outputs, known_targets
from orchestrator.scoring.ranking import top_k
from workers.errors import UserError
from workers.targets import Schema, Targets

BOOSTS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6)
RELATIVES = (0.0, 0.25, 0.5, 0.75)
LABEL_METRICS = ("macro_f1", "label_f1")
THRESHOLDS = 96
TINY = 1e-30


@dataclass(frozen=True)
class Rule:
    threshold: float = 0.5
    boost: float = 0.0
    relative: float = 0.0
    curve: dict[str, list[float]] = field(default_factory=dict)  # the metric at each threshold

    def decide(
        self, scores: np.ndarray, schema: Schema, counts: np.ndarray, k: int | None = None
    ) -> np.ndarray:
        """(rows, outputs) bool. `counts` are the training counts; `k` takes the best k instead."""
        if k is not None:
            check_top_k(k, schema)
            chosen = np.zeros(scores.shape, bool)
            np.put_along_axis(chosen, top_k(scores, k), True, 1)
            return chosen
        boosted = _boosted(scores, counts, self.boost)
        if not schema.is_tags:
            return class_argmax(boosted, schema)
        best = np.maximum(boosted.max(1, keepdims=True), TINY)
        return np.asarray(boosted > self.threshold * best**self.relative)


def check_top_k(k: int | None, schema: Schema) -> None:
    if k is not None and k < 1:
        raise UserError(f"--top-k must be at least 1, not {k}.")
    if k is not None and not schema.is_tags:
        raise UserError("--top-k is for tags; each of these targets gets exactly one class.")


def _boosted(scores: np.ndarray, counts: np.ndarray, boost: float) -> np.ndarray:
    if not boost:
        return scores
    return scores * ((counts.max() / np.maximum(counts, 1)) ** boost).astype(np.float32)


def tune_rule(scores: np.ndarray, targets: Targets, counts: np.ndarray, metric: str) -> Rule:
    """The rule that serves `metric` best. A metric of rankings gets the rule of samples_f1."""
    metric = metric if metric in DECISION_METRICS else "samples_f1"
    boosts = BOOSTS if metric in LABEL_METRICS else BOOSTS[:1]
    if not targets.schema.is_tags:
        rules = [Rule(boost=boost) for boost in boosts]
        decided = (rule.decide(scores, targets.schema, counts) for rule in rules)
        return rules[np.argmax([DECISION_METRICS[metric](Counts.of(d, targets)) for d in decided])]
    if not targets.positives.nnz:
        return Rule()
    best, best_value = Rule(), -np.inf
    for boost in boosts:
        candidates = _Candidates(_boosted(scores, counts, boost), targets)
        for relative in RELATIVES:
            thresholds, tried = candidates.count(relative)
            values = DECISION_METRICS[metric](tried)
            # The peak of a noisy curve is mostly luck; the middle of a plateau is not.
            smooth = gaussian_filter1d(values, 2.0, mode="nearest")
            peaks = np.flatnonzero(smooth >= smooth.max() - 1e-9)
            if smooth.max() > best_value + 1e-9:
                curve = {"threshold": thresholds.tolist(), metric: values.tolist()}
                best = Rule(float(thresholds[peaks[len(peaks) // 2]]), boost, relative, curve)
                best_value = smooth.max()
    return best


class _Candidates:
    """Each row's best few cells: the only ones that a sensible threshold could pass."""

    def __init__(self, scores: np.ndarray, targets: Targets) -> None:
        self.targets = targets
        self.true = np.diff(targets.positives.indptr)
        outputs = top_k(scores, max(32, 4 * int(np.quantile(self.true, 0.95))))
        values = np.maximum(np.take_along_axis(scores, outputs, 1).astype(np.float64), TINY)
        known = np.take_along_axis(known_outputs(targets), outputs, 1)
        self.rows = np.nonzero(known)[0]
        self.outputs, self.values, self.best = outputs[known], values[known], values[self.rows, 0]
        self.hits = np.take_along_axis(targets.positives.toarray(), outputs, 1)[known]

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

        rows, outputs = self.targets.positives.shape
        return thresholds, Counts(
            True,
            tally(self.rows, rows, self.hits),
            tally(self.rows, rows, slice(None)),
            self.true[:, None],
            known_targets(self.targets)[:, None],
            tally(self.outputs, outputs, self.hits),
            tally(self.outputs, outputs, slice(None)),
            self.targets.counts()[:, None],
        )
