"""Scoring rows in tasks, which reduce the scores where they are; and naming the decisions."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from labelfleet.orchestrator.data.predictions import Predictions
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.pipeline.fitted import Fitted
from labelfleet.orchestrator.scoring.cells import at, dense, row_numbers
from labelfleet.orchestrator.scoring.decisions import Rule
from labelfleet.workers.features import Features, Matrix
from labelfleet.workers.targets import Schema
from labelfleet.workers.units import SCORING_ROWS

BLOCK_CELLS = 2**24
TASKS_A_SLOT = 8
# Up to so many scores are kept for a second pass, and not computed again.
KEPT_CELLS = 2**27

# Takes the scores of consecutive blocks of rows, then the arguments of its span of rows.
Reducer = Callable[..., Any]


class Scores:
    """A model's scores of some rows. Each task has a span of the rows, and scores it in blocks."""

    def __init__(self, fitted: Fitted, features: Features, engine: Engine) -> None:
        self.engine, self.cells = engine, len(features) * fitted.cells_a_row
        self.gpu = any(member.learner.uses_gpu for member in fitted.members)
        block = int(np.clip(BLOCK_CELLS // fitted.cells_a_row, 1, SCORING_ROWS))
        # Spans hold whole blocks, so that the number of nodes changes no score.
        step = block * -(-len(features) // (block * TASKS_A_SLOT * engine.slots(self.gpu)))
        edges = [*range(0, len(features), step), len(features)]
        self.spans = list(itertools.starmap(slice, itertools.pairwise(edges)))
        model = engine.share_once(fitted, fitted.without_held_out())
        self._common = (model, engine.share(engine.share_features(features)), block)
        self._kept: list[Any] | None = None

    def keep(self) -> None:
        """Compute the scores now, for several calls of `map`, unless there are too many."""
        if self.cells <= KEPT_CELLS:
            calls = ((*self._common, span, list) for span in self.spans)
            self._kept = list(self.engine.keep(score_rows, calls, len(self.spans), self.gpu))

    def map(
        self, reducer: Reducer, arguments: Callable[[slice], tuple[Any, ...]] = lambda span: ()
    ) -> Iterator[Any]:
        """The reducer's result for each span, in order."""
        if self._kept is None:
            calls = ((*self._common, span, reducer, *arguments(span)) for span in self.spans)
            return self.engine.map_in_order(score_rows, calls, len(self.spans), self.gpu)
        pairs = zip(self._kept, self.spans, strict=True)
        calls = ((kept, reducer, *arguments(span)) for kept, span in pairs)
        return self.engine.map_in_order(reduce_scores, calls, len(self.spans), False)

    def blocks(self) -> Iterator[np.ndarray]:
        """The scores themselves, dense and in the driver."""
        return map(dense, itertools.chain.from_iterable(self.map(list)))


def score_rows(
    fitted: Fitted,
    features: Features,
    block: int,
    span: slice,
    reducer: Reducer,
    *arguments: Any,
    device: str,
) -> Any:
    blocks = features.blocks(np.arange(span.start, span.stop), block)
    return reducer((fitted.scores(values, device) for _, values in blocks), *arguments)


def reduce_scores(blocks: Sequence[Any], reducer: Reducer, *arguments: Any, device: str) -> Any:
    return reducer(blocks, *arguments)


def decided_scores(
    blocks: Iterable[Matrix], rule: Rule, schema: Schema, top_k: int | None
) -> sparse.csr_array:
    """(rows, outputs) the scores of the labels that are given, and no others."""
    parts = []
    for scores in blocks:
        cells = rule.decide(scores, schema, top_k).nonzero()
        parts.append(sparse.csr_array((at(scores, *cells), cells), scores.shape))
    return sparse.vstack(parts, format="csr")


def to_predictions(
    schema: Schema, decided: sparse.csr_array, ids: list[str], places: np.ndarray
) -> Predictions:
    """`places` says which of `ids` the rows of `decided` belong to; the others get no labels.

    A multi-class target without a decision gets None.
    """
    rows, targets = row_numbers(decided), len(schema.names)
    chosen: list[Any]
    if schema.classes is None:
        order = np.lexsort((-decided.data, rows))
        chosen = [schema.names[label] for label in decided.indices[order].tolist()]
        values = decided.data[order].tolist()
    else:
        names = np.array([name for classes in schema.classes for name in classes], object)
        cells = np.full((2, decided.shape[0], targets), None)
        cells[:, rows, schema.owners[decided.indices]] = names[decided.indices], decided.data
        chosen, values = cells.reshape(2, -1).tolist()
        rows = np.repeat(np.arange(decided.shape[0]), targets)
    ends = np.searchsorted(places[rows], np.arange(len(ids) + 1))
    spans = list(map(slice, ends[:-1], ends[1:]))
    labels, scores = [chosen[s] for s in spans], [values[s] for s in spans]
    return Predictions(ids, labels, scores, None if schema.is_tags else schema.names)
