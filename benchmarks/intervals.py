"""How often the 95% intervals hold the true figure, on simulated scores.

python -m benchmarks.intervals

The true figure is the mean over all the samples of that size: with rare labels, a mean over labels
depends on the number of rows.
"""

import json

import numpy as np
from scipy import special

from labelfleet.orchestrator.scoring.decisions import Rule
from labelfleet.orchestrator.scoring.intervals import difference_interval, intervals, jackknife
from labelfleet.orchestrator.scoring.metrics import Evaluation, evaluate
from labelfleet.workers.targets import Schema, Targets

SAMPLES = 600
# Rows, outputs, the rarest output's log odds, rows in a group, and classes of a target.
CASES = {
    "6 tags, 60 rows": (60, 6, -3, 1, 0),
    "6 tags, 400 rows in groups of 5": (400, 6, -3, 5, 0),
    "200 tags, most of them rare, 500 rows": (500, 200, -9, 1, 0),
    "the same in groups of 5": (500, 200, -9, 5, 0),
    "3 targets of 10 classes, 300 rows": (300, 30, -5, 1, 10),
}


def sample(random: np.random.Generator, case: tuple[int, ...]) -> list[Evaluation]:
    """Two models' figures on one sample. The second sees the same signal through more noise."""
    rows, outputs, rarest, group, classes = case
    shape = (rows // group, outputs)
    logits = -1 + (rarest + 1) * np.linspace(0, 1, outputs) ** 0.3
    logits = logits + 2.5 * random.normal(size=shape).repeat(group, 0)
    names = tuple(map(str, range(outputs // (classes or 1))))
    if classes:
        schema = Schema(names, (tuple(map(str, range(classes))),) * len(names))
        noisy = logits + random.gumbel(size=shape).repeat(group, 0)
        codes = noisy.reshape(rows, -1, classes).argmax(2)
    else:
        schema, codes = Schema(names), logits > random.logistic(size=shape).repeat(group, 0)
    truth, found = Targets.from_codes(schema, codes.astype(int)), []
    for noise in (0.3, 1.0):
        scores = special.expit(logits + noise * random.normal(size=logits.shape)).astype(np.float32)
        block = (scores, Rule(0.4).decide(scores, schema), truth)
        found.append(evaluate([block].copy, np.ones(outputs), rows))
    return found


def coverage(case: tuple[int, ...]) -> dict[str, dict[str, float]]:
    random, groups = np.random.default_rng(0), np.arange(case[0]) // case[3]
    figures, differences = [], []
    for _ in range(SAMPLES):
        first, second = sample(random, case)
        own, other = jackknife(first, groups), jackknife(second, groups)
        ranges = intervals(first.metrics, own)
        figures.append([[value, *ranges[name]] for name, value in first.metrics.items()])
        changes = {name: second.metrics[name] - value for name, value in first.metrics.items()}
        differences.append(
            [[d, *difference_interval(d, other[n], own[n])] for n, d in changes.items()]
        )
    shares = {}
    for kind, results in (("figures", figures), ("differences", differences)):
        value, low, high = np.array(results).transpose(2, 0, 1)
        covered = ((low <= value.mean(0)) & (value.mean(0) <= high)).mean(0)
        shares[kind] = dict(zip(first.metrics, covered.round(3).tolist(), strict=True))
    return shares


if __name__ == "__main__":
    for title, case in CASES.items():
        print(json.dumps({title: coverage(case)}))
