"""`predict`: from images or rows to labels."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data import writing
from labelfleet.orchestrator.data.dataset import Dataset
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.predictions import Predictions
from labelfleet.orchestrator.data.reading import from_memory, read_inputs
from labelfleet.orchestrator.data.writing import read_label_names
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.features.images.scan import usable_rows
from labelfleet.orchestrator.features.tables.checks import check_columns
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.orchestrator.pipeline.inference import Scores, decided_scores, to_predictions
from labelfleet.orchestrator.runs.run import StoredRun
from labelfleet.orchestrator.workflows.decision_rule import decision_rule
from labelfleet.orchestrator.workflows.options import (
    OutputOptions,
    PredictOptions,
)
from labelfleet.orchestrator.workflows.prediction_parts import SavedParts
from labelfleet.workers.errors import UserError

# Features are held for so many rows for each task that can run at once, whatever the input's size.
ROWS_A_SLOT = 32768


def predict_to_file(
    run: StoredRun,
    inputs: Sequence[str],
    output: OutputOptions,
    options: PredictOptions,
    columns: DataOptions,
    resources: Resources,
) -> int:
    """The number of rows written. After an interruption, the same call goes on where it stopped."""
    out, given = output.out, output.label_names
    if out and storage.absolute(out) in map(storage.absolute, inputs):
        raise UserError(f"--out {out} is also the input, which would be lost; choose another name.")
    writing.check_output(out, output.imageclef, output.overwrite)
    names, saved = read_label_names(given) if given else run.label_names, SavedParts(out)
    blocks = predict_blocks(run, inputs, options, columns, resources, saved)
    rows = writing.write_predictions(blocks, out, imageclef=output.imageclef, names=names)
    saved.delete()
    return rows


def predict_blocks(
    run: StoredRun,
    inputs: Any,
    options: PredictOptions,
    columns: DataOptions,
    resources: Resources,
    saved: SavedParts | None = None,
) -> Iterator[Predictions]:
    """A block of rows at a time. A skipped image keeps its row, with no labels."""
    schema = run.fitted.schema
    rule, data = decision_rule(run, options), _read(run, inputs, columns)
    with Workspace(resources) as workspace:
        usable, rows = usable_rows(data, workspace, options.skip_bad_images)
        deciding = (rule, schema, options.top_k)

        def decide(start: int) -> Iterator[sparse.csr_array]:
            for scores in score_in_parts(run, usable, workspace, start):
                yield from scores.map(decided_scores, lambda span: deciding)

        used = done = 0
        for decided in saved.resume(run, usable, deciding, decide) if saved else decide(0):
            own = rows[used : used + decided.shape[0]]
            used += len(own)
            stop = len(data) if used == len(rows) else own[-1] + 1
            yield to_predictions(schema, decided, list(data.ids[done:stop]), own - done)
            done = stop


def predict_proba(
    run: StoredRun, inputs: Any, columns: DataOptions, resources: Resources
) -> np.ndarray | list[np.ndarray]:
    data, schema = _read(run, inputs, columns), run.fitted.schema
    with Workspace(resources) as workspace:
        parts = score_in_parts(run, usable_rows(data, workspace, skip=False)[0], workspace)
        scores = np.concatenate([block for part in parts for block in part.blocks()])
    return scores if schema.is_tags else np.split(scores, schema.offsets[1:-1], axis=1)


def score_in_parts(
    run: StoredRun, data: Dataset, workspace: Workspace, start: int = 0
) -> Iterator[Scores]:
    """The scores of the rows from `start` on."""
    featurizer, engine = run.featurizer(workspace.cache), workspace.engine()
    block, step = run.recipe.channel_block, ROWS_A_SLOT * engine.slots(gpu=False)
    if len(data) > step:
        featurizer.fill_cache([data.take(np.arange(start, len(data)))], block, engine)
    for first in range(start, len(data), step):
        part = data.take(np.arange(first, min(first + step, len(data))))
        yield Scores(run.fitted, featurizer.featurize([part], block, engine), engine)


def _read(run: StoredRun, inputs: Any, columns: DataOptions) -> Dataset:
    if isinstance(inputs, str | os.PathLike):
        inputs = [inputs]
    if getattr(inputs, "ndim", 0) == 1 or isinstance(inputs, Iterator):  # a Series, or a glob
        inputs = list(inputs)
    if isinstance(inputs, Sequence) and all(isinstance(i, str | os.PathLike) for i in inputs):
        data = read_inputs(inputs, run.layout, columns, on_disk=True)
    else:
        data = from_memory(inputs, run.layout, columns)
    check_columns(run.encoder, data)
    return data
