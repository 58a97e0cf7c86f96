"""`predict`: from images or rows to labels."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from labelfleet.orchestrator.data.dataset import Dataset
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.predictions import Predictions
from labelfleet.orchestrator.data.reading import from_memory, read_inputs
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.features.images.scan import usable_rows
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.orchestrator.pipeline.inference import stream_scores, to_predictions
from labelfleet.orchestrator.runs.run import StoredRun
from labelfleet.orchestrator.scoring.decisions import check_top_k
from labelfleet.orchestrator.workflows.options import PredictOptions

# Features are computed for so many rows at a time, so that memory does not grow with the input.
ROWS_AT_A_TIME = 32768


def predict_blocks(
    run: StoredRun, inputs: Any, options: PredictOptions, columns: DataOptions, resources: Resources
) -> Iterator[Predictions]:
    """A block of rows at a time. A skipped image keeps its row, with no labels."""
    check_top_k(options.top_k, run.fitted.schema)
    data = _read(run, inputs, columns)
    with Workspace(resources) as workspace:
        usable, rows = usable_rows(data, workspace, options.skip_bad_images)
        used = done = 0
        for scores in score_rows(run, usable, workspace):
            own = rows[used : used + len(scores)]
            used += len(scores)
            stop = len(data) if used == len(rows) else own[-1] + 1
            yield to_predictions(run.fitted, scores, data.ids[done:stop], own - done, options.top_k)
            done = stop


def predict_proba(
    run: StoredRun, inputs: Any, columns: DataOptions, resources: Resources
) -> np.ndarray | list[np.ndarray]:
    data, schema = _read(run, inputs, columns), run.fitted.schema
    with Workspace(resources) as workspace:
        data, _ = usable_rows(data, workspace, skip=False)
        scores = np.concatenate(list(score_rows(run, data, workspace)))
    return scores if schema.is_tags else np.split(scores, schema.offsets[1:-1], axis=1)


def score_rows(run: StoredRun, data: Dataset, workspace: Workspace) -> Iterator[np.ndarray]:
    featurizer, engine = run.featurizer(workspace.cache), workspace.engine()
    for start in range(0, len(data), ROWS_AT_A_TIME):
        part = data.take(np.arange(start, min(start + ROWS_AT_A_TIME, len(data))))
        features = featurizer.featurize([part], run.recipe.channel_block, engine)
        yield from stream_scores(run.fitted, features, engine)


def _read(run: StoredRun, inputs: Any, columns: DataOptions) -> Dataset:
    if isinstance(inputs, str | os.PathLike):
        inputs = [inputs]
    if getattr(inputs, "ndim", 0) == 1 or isinstance(inputs, Iterator):  # a Series, or a glob
        inputs = list(inputs)
    if isinstance(inputs, Sequence) and all(isinstance(i, str | os.PathLike) for i in inputs):
        return read_inputs(inputs, run.layout, columns)
    return from_memory(inputs, run.layout)
