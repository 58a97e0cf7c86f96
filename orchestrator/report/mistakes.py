"""Where a model is right and wrong: calibration, confusions, and the best and worst rows."""

from dataclasses import dataclass

import numpy as np

from labelfleet.orchestrator.report.charts import Axis, Chart, Series
from labelfleet.orchestrator.report.names import Names
from labelfleet.orchestrator.report.page import Grid, Table
from labelfleet.orchestrator.scoring.cells import at
from labelfleet.orchestrator.scoring.counts import ratio
from labelfleet.orchestrator.scoring.outcomes import LOWEST_LEADING_SCORE, Outcomes

BINS = 10
FEWEST_IN_A_BIN = 5
MOST_CLASSES = 10
MOST_MATRICES = 12
MOST_CONFUSIONS = 100
MOST_PAIRS_A_ROW = 400  # a row with more mistakes says nothing about any one pair
EXAMPLES = 6
MOST_TAGS = 12


@dataclass(frozen=True)
class Example:
    row: int
    f1: float
    tags: list[tuple[str, int, float]]  # verdict, output, score
    more: int  # tags that are not shown


def reliability(outcomes: Outcomes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each bin of scores that has any: their mean, the share that is true, and their number."""
    cells = outcomes.scores.tocoo()
    counted = cells.data >= LOWEST_LEADING_SCORE
    scores = cells.data[counted]
    true = at(outcomes.truth.positives, cells.row[counted], cells.col[counted])
    bins = np.minimum((scores * BINS).astype(np.int8), BINS - 1)
    sizes = np.bincount(bins)
    mean_scores, true_shares = (np.bincount(bins, values)[sizes > 0] for values in (scores, true))
    sizes = sizes[sizes > 0]
    return mean_scores / sizes, true_shares / sizes, sizes


def calibration_chart(outcomes: Outcomes) -> Chart | None:
    mean_scores, true_shares, sizes = reliability(outcomes)
    steady = sizes >= FEWEST_IN_A_BIN
    if not steady.any():
        return None
    gap = np.average(np.abs(mean_scores - true_shares), weights=sizes)
    note = f"Scores from {LOWEST_LEADING_SCORE} up, in tenths; off by {gap:.3f} on average."
    series = [
        Series("line", [0, 1], [0, 1], "guide", "perfect"),
        Series("line", mean_scores[steady], true_shares[steady]),
        Series("dots", mean_scores[steady], true_shares[steady]),
    ]
    x, y = Axis.linear("score", 1), Axis.linear("share that is true", 1)
    return Chart("Calibration", note, x, y, series)


def confused_pairs(outcomes: Outcomes, names: Names) -> Table | None:
    """How often one label is missed in a row where another is wrongly given."""
    truth, given = outcomes.truth, outcomes.decisions
    missed, wrong = (truth.positives > given).astype(np.int32), given > truth.positives
    rows = np.diff(missed.indptr).astype(float) * np.diff(wrong.indptr) <= MOST_PAIRS_A_ROW
    pairs = (missed[rows].T @ wrong[rows]).tocoo()
    counts, owners = pairs.data, truth.schema.owners
    if not truth.schema.is_tags:
        counts = counts * (owners[pairs.row] == owners[pairs.col])
    shown = np.argsort(-counts, kind="stable")[: min(MOST_CONFUSIONS, np.count_nonzero(counts))]
    chosen = zip(pairs.row[shown], pairs.col[shown], counts[shown], strict=True)
    lines = [
        [names.output(true), names.output(other), str(n), str(outcomes.counts.label_true[true])]
        for true, other, n in chosen
    ]
    return Table(["Missed", "Given instead", "Rows", "Of"], lines, (0, 1)) if lines else None


def confusion_matrices(outcomes: Outcomes, names: Names) -> list[Grid]:
    """For the multi-class targets with the most errors."""
    schema, counts = outcomes.truth.schema, outcomes.counts
    if schema.classes is None:
        return []
    errors = np.bincount(schema.owners, counts.label_true - counts.label_hits)
    grids = []
    for target in np.sort(np.argsort(-errors, kind="stable")[:MOST_MATRICES]):
        own = slice(*schema.offsets[target : target + 2])
        commonest = np.argsort(-counts.label_true[own], kind="stable")
        shown = np.sort(commonest[:MOST_CLASSES])
        rows = [names.readable(schema.classes[target][one]) for one in shown]
        if len(commonest) > len(shown):
            rows.append(f"({len(commonest) - len(shown)} more)")
        places = np.full(len(commonest), len(shown))
        places[shown] = np.arange(len(shown))
        predicted = np.full(len(outcomes.truth), len(rows))  # the last column counts the blanks
        answered, classes = outcomes.decisions[:, own].nonzero()
        predicted[answered] = places[classes]
        known, true = outcomes.truth.positives[:, own].nonzero()
        matrix = np.zeros((len(rows), len(rows) + 1), int)
        np.add.at(matrix, (places[true], predicted[known]), 1)
        columns = [*rows, "(blank)"] if matrix[:, -1].any() else rows
        cells = [
            [(str(n or ""), n / max(1, line.sum())) for n in line[: len(columns)]]
            for line in matrix
        ]
        title = names.readable(schema.names[target])
        grids.append(Grid(title, "predicted", "true", columns, rows, cells))
    return grids


def best_and_worst(
    outcomes: Outcomes, best: int = EXAMPLES, worst: int = EXAMPLES
) -> tuple[list[Example], list[Example]]:
    """By F1; among equals, more hits are better and more errors worse."""
    counts = outcomes.counts
    f1 = ratio(2 * counts.row_hits, counts.row_predicted + counts.row_true, np.nan)
    order = np.lexsort((counts.row_hits - counts.row_errors, f1))
    order = order[np.isfinite(f1[order])]
    half = len(order) // 2
    return (
        [_example(outcomes, row, f1[row]) for row in order[half:][::-1][:best]],
        [_example(outcomes, row, f1[row]) for row in order[:half][:worst] if f1[row] < 1],
    )


def _example(outcomes: Outcomes, row: int, f1: float) -> Example:
    true, given = (set(m[[row]].indices) for m in (outcomes.truth.positives, outcomes.decisions))
    scores = outcomes.scores[[row]]
    score_of = dict(zip(scores.indices, scores.data.tolist(), strict=True))
    verdicts = {"right": true & given, "wrong": given - true, "missed": true - given}
    tags = [
        (verdict, int(output), score_of.get(output, 0.0))
        for verdict, outputs in verdicts.items()
        for output in sorted(outputs)
    ]
    return Example(int(row), float(f1), tags[:MOST_TAGS], max(0, len(tags) - MOST_TAGS))
