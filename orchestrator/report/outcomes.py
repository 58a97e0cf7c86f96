"""What a model predicted for the reported rows: calibration, confusions, best and worst rows."""

import base64
import io
from dataclasses import dataclass

import numpy as np

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.report.charts import Axis, Chart, Series
from labelfleet.orchestrator.report.page import Grid
from labelfleet.orchestrator.scoring.counts import Counts, known_outputs, ratio
from labelfleet.workers.targets import Targets

BINS = 10
FEWEST_IN_A_BIN = 5
LOWEST_SCORE = 0.01  # nearly all scores lie below it, and would drown the first bin
MOST_CLASSES = 10
MOST_MATRICES = 12
EXAMPLES = 6
MOST_TAGS = 12
THUMBNAIL_SIDE = 160


@dataclass(frozen=True)
class Outcomes:
    scores: np.ndarray  # (rows, the model's outputs)
    decisions: np.ndarray  # (rows, outputs), with those that the model lacks after its own
    truth: Targets


@dataclass(frozen=True)
class Example:
    row: int
    f1: float
    tags: list[tuple[str, int, float | None]]  # verdict, output, score
    more: int  # tags that are not shown


def reliability(outcomes: Outcomes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each bin of scores that has any: their mean, the share that is true, and their number."""
    width = outcomes.scores.shape[1]
    counted = outcomes.scores >= LOWEST_SCORE
    if outcomes.truth.unknown.nnz:
        counted &= known_outputs(outcomes.truth)[:, :width]
    scores = outcomes.scores[counted]
    true = outcomes.truth.positives[:, :width].toarray()[counted]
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
    note = f"Scores from {LOWEST_SCORE} up, in tenths; off by {gap:.3f} on average."
    series = [
        Series("line", [0, 1], [0, 1], "guide", "perfect"),
        Series("line", mean_scores[steady], true_shares[steady]),
        Series("dots", mean_scores[steady], true_shares[steady]),
    ]
    x, y = Axis.linear("score", 1), Axis.linear("share that is true", 1)
    return Chart("Calibration", note, x, y, series)


def confusion_matrices(outcomes: Outcomes, targets: list[str], classes: list[str]) -> list[Grid]:
    """For the targets with the most errors. `classes` names each output."""
    schema = outcomes.truth.schema
    rows, outputs = outcomes.truth.positives.nonzero()
    owners = schema.owners[outputs]
    errors = np.bincount(owners, ~outcomes.decisions[rows, outputs], len(targets))
    grids = []
    for target in np.sort(np.argsort(-errors, kind="stable")[:MOST_MATRICES]):
        start, stop = schema.offsets[target : target + 2]
        true = outputs[owners == target] - start
        predicted = outcomes.decisions[rows[owners == target], start:stop].argmax(1)
        commonest = np.argsort(-np.bincount(true, minlength=stop - start), kind="stable")
        shown = np.sort(commonest[:MOST_CLASSES])
        names = [classes[start + one] for one in shown]
        if len(commonest) > len(shown):
            names.append(f"({len(commonest) - len(shown)} more)")
        places = np.full(stop - start, len(shown))
        places[shown] = np.arange(len(shown))
        matrix = np.zeros((len(names), len(names)), int)
        np.add.at(matrix, (places[true], places[predicted]), 1)
        cells = [[(str(n or ""), n / max(1, line.sum())) for n in line] for line in matrix]
        grids.append(Grid(targets[target], "predicted", "true", names, names, cells))
    return grids


def best_and_worst(outcomes: Outcomes) -> tuple[list[Example], list[Example]]:
    """By F1; among equals, more hits are better and more errors worse."""
    counts = Counts.of(outcomes.decisions, outcomes.truth)
    f1 = ratio(2 * counts.row_hits, counts.row_predicted + counts.row_true, np.nan)
    order = np.lexsort((counts.row_hits - counts.row_errors, f1))
    order = order[np.isfinite(f1[order])]
    half = len(order) // 2
    best = [_example(outcomes, row, f1[row]) for row in order[half:][::-1][:EXAMPLES]]
    worst = [_example(outcomes, row, f1[row]) for row in order[:half][:EXAMPLES]]
    return best, worst


def _example(outcomes: Outcomes, row: int, f1: float) -> Example:
    truth, scores = outcomes.truth.take(np.array([row])), outcomes.scores[row]
    true, predicted = (
        truth.positives.toarray()[0],
        outcomes.decisions[row] & known_outputs(truth)[0],
    )
    verdicts = {"right": true & predicted, "wrong": predicted & ~true, "missed": true & ~predicted}
    tags = [
        (verdict, int(output), float(scores[output]) if output < len(scores) else None)
        for verdict, chosen in verdicts.items()
        for output in np.flatnonzero(chosen)
    ]
    return Example(int(row), float(f1), tags[:MOST_TAGS], max(0, len(tags) - MOST_TAGS))


def thumbnail(path: str) -> str | None:
    """A data URI; None if the file has gone, which is no reason to lose a finished model."""
    from labelfleet.workers.vision.decoding import decode

    try:
        picture = decode(storage.read_bytes(path), THUMBNAIL_SIDE)
    except (OSError, ValueError):
        return None
    picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    picture.info.clear()  # a JPEG's comment would be copied
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()
