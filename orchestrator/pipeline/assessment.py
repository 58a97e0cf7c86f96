"""A model's metrics against a file's answers, which may hold labels that the model lacks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.data.alignment import align_targets
from labelfleet.orchestrator.pipeline.fitted import Fitted
from labelfleet.orchestrator.pipeline.inference import Scores
from labelfleet.orchestrator.scoring.cells import widened
from labelfleet.orchestrator.scoring.counts import known_targets
from labelfleet.orchestrator.scoring.decisions import Rule, tune_rule
from labelfleet.orchestrator.scoring.metrics import Block, Evaluation, evaluate_in_parts
from labelfleet.workers.errors import UserError
from labelfleet.workers.features import Matrix
from labelfleet.workers.targets import Schema, Targets


def in_scope(targets: Targets, schema: Schema, recipe: Recipe) -> Targets:
    """`targets` in the model's order. A label subset defines the task, so other labels go."""
    if recipe.labels.subset != "all" and targets.schema.is_tags:
        targets = targets.select(np.flatnonzero(np.isin(targets.schema.names, schema.names)))
    targets = align_targets(targets, schema)
    if not known_targets(targets).any():
        raise UserError("Every target of the file is blank; use `predict` for unlabelled rows.")
    return targets


def assess(
    fitted: Fitted,
    scores: Scores | Callable[[], Iterable[Matrix]],
    targets: Targets,
    top_k: int | None = None,
) -> Evaluation:
    """`targets` come from `in_scope`. What the model cannot predict counts as missed."""
    decisions = _Decisions(fitted.rule, fitted.schema, top_k)
    if isinstance(scores, Scores):
        scores.keep()

    def over_rows(function: Callable[[Iterable[Block]], Any]) -> Iterable[Any]:
        if isinstance(scores, Scores):
            return scores.map(decisions.apply, lambda span: (targets.take(span), function))
        return [decisions.apply(scores(), targets, function)]

    counts = decisions.widened(fitted.counts, targets.schema)
    return evaluate_in_parts(over_rows, targets.schema, counts, fitted.training_rows)


@dataclass(frozen=True)
class _Decisions:
    """The small part of a model that a task needs to compare scores with the truth."""

    rule: Rule
    schema: Schema
    top_k: int | None

    def widened(self, values: Matrix, schema: Schema) -> Matrix:
        """With zeros for the outputs of `schema` that the model lacks."""
        own = self.schema
        if own.n_outputs == schema.n_outputs:
            return values
        places = schema.offsets[own.owners] + np.arange(own.n_outputs) - own.offsets[own.owners]
        return widened(values, places, schema.n_outputs)

    def apply(
        self, scores: Iterable[Matrix], targets: Targets, function: Callable[..., Any]
    ) -> Any:
        def blocks() -> Iterator[Block]:
            start, schema = 0, targets.schema
            for block in scores:
                given = self.rule.decide(block, self.schema, self.top_k)
                truth = targets.take(slice(start, start + block.shape[0]))
                yield self.widened(block, schema), self.widened(given, schema), truth
                start += len(truth)

        return function(blocks())


def validation_figures(
    fitted: Fitted, targets: Targets, metric: str
) -> tuple[Evaluation, Evaluation] | None:
    """The model's figures on the reported rows, and those of always giving the commonest labels."""
    held = fitted.held_out
    if held is None:
        return None
    reported = targets.take(held.rows[held.reported])
    model = assess(fitted, lambda: [held.scores[held.reported]], reported)
    # Small differences let a threshold separate equally common labels.
    shares = (fitted.counts + np.linspace(0.5, 0, len(fitted.counts))) / (fitted.training_rows + 1)

    def constant(rows: int) -> Matrix:
        row = shares.astype(np.float32)[None]
        if isinstance(held.scores, np.ndarray):
            return np.repeat(row, rows, 0)
        row[0, np.argsort(-shares)[np.diff(held.scores.indptr).max(initial=1) :]] = 0
        return sparse.csr_array(row)[np.zeros(rows, int)]

    tuning = targets.take(held.rows[~held.reported]).select(np.arange(len(fitted.schema.names)))
    rule = (
        tune_rule(constant(len(tuning)), tuning, metric) if fitted.rule.threshold else fitted.rule
    )
    return model, assess(replace(fitted, rule=rule), lambda: [constant(len(reported))], reported)
