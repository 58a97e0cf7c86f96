"""All the metrics of a set of rows, from scores that stream in blocks."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from labelfleet.orchestrator.scoring import ranking
from labelfleet.orchestrator.scoring.counts import DECISION_METRICS, Counts, known_cells, ratio
from labelfleet.orchestrator.scoring.outcomes import Outcomes, notable_scores
from labelfleet.workers.features import Matrix, stack
from labelfleet.workers.propensity import propensities
from labelfleet.workers.targets import Schema, Targets

# Scores, decisions and truth of consecutive rows.
Block = tuple[Matrix, Matrix, Targets]
ROW_RANKINGS = ("p_at_1", "p_at_3", "p_at_5", "ndcg_at_5")
# With more labels, the details leave out those that are neither true nor predicted.
MOST_DETAILED_LABELS = 10_000


@dataclass(frozen=True, repr=False)
class Evaluation:
    rows: int
    metrics: dict[str, float]
    details: dict[str, dict[str, Any]]  # each label's or target's own figures
    is_tags: bool
    outcomes: Outcomes | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        names = (
            ("samples_f1", "map", "p_at_1") if self.is_tags else ("hamming_score", "exact_match")
        )
        figures = ", ".join(f"{name} {self.metrics[name]:.3f}" for name in names)
        return f"<Evaluation of {self.rows:,} rows: {figures}>"

    @property
    def details_key(self) -> str:
        return "per_label" if self.is_tags else "per_target"

    def to_json(self) -> dict[str, Any]:
        return {"rows": self.rows, **self.metrics, self.details_key: self.details}


def evaluate(
    blocks: Callable[[], Iterable[Block]], training_counts: np.ndarray, training_rows: int
) -> Evaluation:
    """`blocks` is called for each pass. The training counts give the propensities of psp_at_5."""
    schema = next(iter(blocks()))[2].schema
    return evaluate_in_parts(
        lambda reduce: [reduce(blocks())], schema, training_counts, training_rows
    )


def _first_pass(blocks: Iterable[Block], propensity: np.ndarray) -> list[tuple[Any, ...]]:
    parts = []
    for scores, decisions, targets in blocks:
        given = known_cells(sparse.csr_array(decisions), targets)
        cells = (targets.positives, targets.unknown, given, notable_scores(scores, given, targets))
        by_row = ranking.row_rankings(scores, targets, propensity)
        parts.append((by_row, ranking.positive_keys(scores, targets), *cells))
    return parts


def _second_pass(blocks: Iterable[Block], edges: np.ndarray) -> np.ndarray:
    return sum(
        (ranking.cells_below(edges, scores, targets) for scores, _, targets in blocks), 0 * edges
    )


def evaluate_in_parts(
    over_rows: Callable[[Callable[[Iterable[Block]], Any]], Iterable[Any]],
    schema: Schema,
    training_counts: np.ndarray,
    training_rows: int,
) -> Evaluation:
    """`over_rows` applies a function to the blocks of each part of the rows, perhaps in tasks."""
    propensity = propensities(training_counts, training_rows, 0.55, 1.5)
    parts = over_rows(partial(_first_pass, propensity=propensity))
    ranked, keys, *cells = zip(*itertools.chain.from_iterable(parts), strict=True)
    positives, unknown, decisions, scores = map(stack, cells)
    truth = Targets(schema, positives, unknown)
    counts = Counts.of(decisions, truth)
    by_row = {name: np.concatenate([block[name] for block in ranked]) for name in ranked[0]}
    auroc, precision, false_above = ranking.label_rankings(
        np.concatenate(keys),
        lambda edges: sum(over_rows(partial(_second_pass, edges=edges)), 0 * edges),
        schema.n_outputs,
    )
    metrics = {name: measure(counts) for name, measure in DECISION_METRICS.items()}
    metrics |= {"auroc": _mean(auroc, 0.5), "map": _mean(precision, 0)}
    metrics |= {name: counts.row_mean(by_row[name]) for name in ROW_RANKINGS}
    metrics["psp_at_5"] = ratio(by_row["gained"].sum(), by_row["attainable"].sum())
    figures = {name: float(value) for name, value in metrics.items()}
    outcomes = Outcomes(truth, scores, decisions, counts, by_row, false_above)
    details = _details(schema, counts, auroc, precision)
    return Evaluation(len(truth), figures, details, schema.is_tags, outcomes)


def _details(
    schema: Schema, counts: Counts, auroc: np.ndarray, precision: np.ndarray
) -> dict[str, dict[str, Any]]:
    shown = np.arange(schema.n_outputs)
    if schema.is_tags and len(shown) > MOST_DETAILED_LABELS:
        shown = np.flatnonzero(counts.label_true + counts.label_predicted)
    columns = {
        "support": counts.label_true,
        "predicted": counts.label_predicted,
        "precision": counts.label_precision,
        "recall": counts.label_recall,
        "f1": counts.label_f1,
        "auroc": np.where(np.isnan(auroc), np.array(None), auroc),
        "average_precision": np.where(np.isnan(precision), np.array(None), precision),
    }
    outputs = [
        dict(zip(columns, values, strict=True))
        for values in zip(*(column[shown].tolist() for column in columns.values()), strict=True)
    ]
    if schema.classes is None:
        return dict(zip((schema.names[label] for label in shown.tolist()), outputs, strict=True))
    details = {}
    for name, classes, start in zip(schema.names, schema.classes, schema.offsets, strict=False):
        own = slice(start, start + len(classes))
        details[name] = {
            "accuracy": float(ratio(counts.label_hits[own].sum(), counts.label_true[own].sum())),
            "classes": dict(zip(classes, outputs[own], strict=True)),
        }
    return details


def _mean(values: np.ndarray, otherwise: float) -> np.ndarray:
    return ratio(np.nansum(values), np.isfinite(values).sum(), otherwise)
