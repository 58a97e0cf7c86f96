"""All the metrics of a set of rows, from scores that stream in blocks."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from labelfleet.orchestrator.scoring import ranking
from labelfleet.orchestrator.scoring.counts import DECISION_METRICS, Counts, ratio
from labelfleet.workers.propensity import propensities
from labelfleet.workers.targets import Schema, Targets

# Scores, decisions and truth of consecutive rows.
Block = tuple[np.ndarray, np.ndarray, Targets]
ROW_RANKINGS = ("p_at_1", "p_at_3", "p_at_5", "ndcg_at_5")


@dataclass(frozen=True, repr=False)
class Evaluation:
    rows: int
    metrics: dict[str, float]
    details: dict[str, dict[str, Any]]  # each label's or target's own figures
    is_tags: bool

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
    return [
        (
            Counts.of(decisions, targets),
            ranking.row_rankings(scores, targets, propensity),
            ranking.positive_keys(scores, targets),
        )
        for scores, decisions, targets in blocks
    ]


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
    counted, ranked, positives = zip(*itertools.chain.from_iterable(parts), strict=True)
    counts = Counts.join(counted)
    by_row = {name: np.concatenate([block[name] for block in ranked]) for name in ranked[0]}
    auroc, precision = ranking.label_rankings(
        np.concatenate(positives),
        lambda edges: sum(over_rows(partial(_second_pass, edges=edges)), 0 * edges),
        schema.n_outputs,
    )
    metrics = {name: measure(counts) for name, measure in DECISION_METRICS.items()}
    metrics |= {"auroc": _mean(auroc, 0.5), "map": _mean(precision, 0)}
    metrics |= {name: counts.row_mean(by_row[name]) for name in ROW_RANKINGS}
    metrics["psp_at_5"] = ratio(by_row["gained"].sum(), by_row["attainable"].sum())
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
        for values in zip(*(column.tolist() for column in columns.values()), strict=True)
    ]
    details = dict(zip(schema.names, outputs, strict=False))
    for name, classes, start in zip(
        schema.names, schema.classes or (), schema.offsets, strict=False
    ):
        own = slice(start, start + len(classes))
        details[name] = {
            "accuracy": float(ratio(counts.label_hits[own].sum(), counts.label_true[own].sum())),
            "classes": dict(zip(classes, outputs[own], strict=True)),
        }
    figures = {name: float(value) for name, value in metrics.items()}
    return Evaluation(len(counts.row_true), figures, details, schema.is_tags)


def _mean(values: np.ndarray, otherwise: float) -> np.ndarray:
    return ratio(np.nansum(values), np.isfinite(values).sum(), otherwise)
