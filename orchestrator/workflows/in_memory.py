"""Predictions for images and rows that a program holds, made by a `Predictor`."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from labelfleet.orchestrator.data.columns.names import is_image_file
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.runs.run import StoredRun
from labelfleet.orchestrator.workflows.predictor import Pixels, Predictor
from labelfleet.workers.errors import UserError
from labelfleet.workers.features import Matrix

log = logging.getLogger(__name__)

# More image files or rows than these repay the start of tasks, and the feature cache.
MOST_FILES, MOST_ROWS = 8, 1024
IMAGES_AT_ONCE = 64

# Some ids, the scores of those that could be read, and the places of these among the ids.
Scored = tuple[list[str], Matrix, np.ndarray]


def as_sequence(run: StoredRun, inputs: Any) -> Any:
    """One image or one row becomes a list of one, and an iterator or a Series a list."""
    if _is_path(inputs):
        return [inputs]
    if run.backbones and _is_content(inputs):
        return list(inputs) if getattr(inputs, "ndim", 0) == 4 else [inputs]
    if isinstance(inputs, Mapping):
        return [inputs]
    if getattr(inputs, "ndim", 0) == 1 or isinstance(inputs, Iterator):
        return list(inputs)
    return inputs


def suits(run: StoredRun, inputs: Any, resources: Resources) -> bool:
    """Whether `inputs`, from `as_sequence`, are predicted here and not by tasks."""
    is_list, anywhere = isinstance(inputs, Sequence), resources == Resources()
    if not run.backbones:
        rows = len(inputs) if is_list else (*getattr(inputs, "shape", ()), 0)[0]
        return anywhere and 0 < rows <= MOST_ROWS and not (is_list and any(map(_is_path, inputs)))
    if not is_list or not inputs:
        return False
    if isinstance(inputs[0], Mapping):
        return any(_is_content(_image_of(run, row)) for row in inputs)
    if not all(map(_is_path, inputs)):
        return True
    are_few = len(inputs) <= MOST_FILES and all(is_image_file(str(one)) for one in inputs)
    return anywhere and are_few and not run.encoder


def scored(predictor: Predictor, inputs: Any, columns: DataOptions, skip: bool) -> Iterator[Scored]:
    run, table = predictor.run, None
    if predictor.rows and not run.backbones:
        ids, table = predictor.rows.encode(inputs, columns)
        yield ids, predictor.scores(table), np.arange(len(ids))
        return
    if predictor.rows:
        image = run.layout["image"]
        if not all(isinstance(row, Mapping) for row in inputs):
            raise UserError(f"This run reads columns too. Give dicts, with the image as {image!r}.")
        rows = [{key: row[key] for key in row if key != image} for row in inputs]
        table = predictor.rows.encode(rows, columns)[1]
    for start in range(0, len(inputs), IMAGES_AT_ONCE):
        given = [_image_of(run, one) for one in inputs[start : start + IMAGES_AT_ONCE]]
        ids = [str(one if _is_path(one) else number) for number, one in enumerate(given, start + 1)]
        images = [_pixels(predictor, *pair, skip) for pair in zip(given, ids, strict=True)]
        places = np.flatnonzero(list(map(bool, images)))
        scores: Matrix = sparse.csr_array((0, run.fitted.schema.n_outputs), dtype=np.float32)
        if len(places):
            own = None if table is None else table[start + places]
            scores = predictor.scores(predictor.features(list(filter(None, images)), own))
        yield ids, scores, places


def _pixels(predictor: Predictor, image: Any, name: str, skip: bool) -> Pixels:
    """Empty for an image that is skipped."""
    try:
        return predictor.pixels(image)
    except (OSError, ValueError) as error:
        why = "no such file" if isinstance(error, FileNotFoundError) else error
        if not skip:
            message = f"Image {name} cannot be read: {why}. Mend it, or set skip_bad_images."
            raise UserError(message) from None
        log.warning("Image %s cannot be read: %s. It is skipped.", name, why)
        return []


def _image_of(run: StoredRun, given: Any) -> Any:
    return given.get(run.layout["image"]) if isinstance(given, Mapping) else given


def _is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def _is_content(inputs: Any) -> bool:
    if isinstance(inputs, np.ndarray):
        return inputs.ndim > 1 and inputs.dtype.kind in "biuf"
    is_bytes = isinstance(inputs, bytes | bytearray | memoryview)
    return is_bytes or hasattr(inputs, "getpixel") or callable(getattr(type(inputs), "read", None))
