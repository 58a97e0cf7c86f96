"""A model's metrics against a file's answers, which may hold labels that the model lacks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.data.alignment import align_targets
from labelfleet.orchestrator.pipeline.fitted import Fitted
from labelfleet.orchestrator.scoring.counts import known_targets
from labelfleet.orchestrator.scoring.decisions import tune_rule
from labelfleet.orchestrator.scoring.metrics import Block, Evaluation, evaluate
from labelfleet.workers.errors import UserError
from labelfleet.workers.targets import Schema, Targets

# Scores of up to so many cells are kept for the second pass of the metrics, not computed again.
KEPT_CELLS = 2**27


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
    scores: Callable[[], Iterable[np.ndarray]],
    targets: Targets,
    top_k: int | None = None,
) -> Evaluation:
    """`targets` come from `in_scope`. What the model cannot predict counts as missed."""
    own, schema = fitted.schema, targets.schema
    places = schema.offsets[own.owners] + np.arange(own.n_outputs) - own.offsets[own.owners]
    kept = list(scores()) if len(targets) * own.n_outputs <= KEPT_CELLS else None

    def widened(values: np.ndarray) -> np.ndarray:
        if len(places) == schema.n_outputs:
            return values
        wide = np.zeros((*values.shape[:-1], schema.n_outputs), values.dtype)
        wide[..., places] = values
        return wide

    def blocks() -> Iterator[Block]:
        start = 0
        for block in kept or scores():
            truth = targets.take(slice(start, start + len(block)))
            yield widened(block), widened(fitted.decide(block, top_k)), truth
            start += len(block)

    return evaluate(blocks, widened(fitted.counts), fitted.training_rows)


def validation_figures(
    fitted: Fitted, targets: Targets, metric: str
) -> tuple[Evaluation, Evaluation] | None:
    """The model's figures on the reported rows, and those of always giving the commonest labels."""
    held = fitted.held_out
    if held is None:
        return None
    reported = targets.take(held.rows[held.reported])
    model = assess(fitted, lambda: [held.scores[held.reported]], reported)
    # A slight slope, so that a threshold can part equally common labels.
    shares = (fitted.counts + np.linspace(0.5, 0, len(fitted.counts))) / (fitted.training_rows + 1)

    def constant(rows: int) -> np.ndarray:
        return np.tile(shares.astype(np.float32), (rows, 1))

    tuning = targets.take(held.rows[~held.reported]).select(np.arange(len(fitted.schema.names)))
    rule = tune_rule(constant(len(tuning)), tuning, metric)
    return model, assess(replace(fitted, rule=rule), lambda: [constant(len(reported))], reported)
