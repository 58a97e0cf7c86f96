"""Scoring rows in blocks, and naming what was decided."""

from collections.abc import Iterator

import numpy as np

from labelfleet.orchestrator.data.predictions import Predictions
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.pipeline.fitted import Fitted
from labelfleet.workers.features import Features, Matrix
from labelfleet.workers.units import SCORING_ROWS

BLOCK_CELLS = 2**24


def score_block(fitted: Fitted, block: Matrix, *, device: str) -> np.ndarray:
    """The scoring task."""
    return fitted.scores(block, device)


def stream_scores(fitted: Fitted, features: Features, engine: Engine) -> Iterator[np.ndarray]:
    """The scores of consecutive blocks of rows."""
    size = int(np.clip(BLOCK_CELLS // fitted.schema.n_outputs, 1, SCORING_ROWS))
    model = engine.share_once(fitted, fitted.without_held_out())
    calls = ((model, block) for _, block in features.blocks(np.arange(len(features)), size))
    gpu = any(member.learner.uses_gpu for member in fitted.members)
    yield from engine.map_in_order(score_block, calls, -(-len(features) // size), gpu)


def to_predictions(
    fitted: Fitted, scores: np.ndarray, ids: list[str], places: np.ndarray, top_k: int | None
) -> Predictions:
    """`places` says which of `ids` the rows of `scores` belong to; the others get no labels."""
    schema = fitted.schema
    rows, outputs = np.nonzero(fitted.decide(scores, top_k))
    if schema.is_tags:
        order = np.lexsort((-scores[rows, outputs], rows))
        rows, outputs = rows[order], outputs[order]
    names = [name for classes in schema.classes or [schema.names] for name in classes]
    chosen, values = [names[output] for output in outputs], scores[rows, outputs].tolist()
    ends = np.searchsorted(places[rows], np.arange(len(ids) + 1))
    spans = list(map(slice, ends[:-1], ends[1:]))
    targets = None if schema.is_tags else schema.names
    return Predictions(ids, [chosen[s] for s in spans], [values[s] for s in spans], targets)
