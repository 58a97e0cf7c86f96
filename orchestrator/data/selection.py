"""The rows of a file that a command uses, where the file marks its test and validation rows."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from labelfleet.orchestrator.data.dataset import Dataset
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.reading import read_dataset
from labelfleet.orchestrator.data.splits import NAMES, TEST, TRAIN, VALID
from labelfleet.workers.errors import UserError

logger = logging.getLogger(__name__)


def read_training_rows(sources: Sequence[Any], options: DataOptions) -> list[Dataset]:
    """The rows to train on and, if there are any, those to validate on.

    `sources` are DATA and --valid, which may be None. A command with no --valid gives DATA alone,
    and gets the validation rows among the training rows. Test rows are left out.
    """
    data, later = read_dataset(sources[0], options, on_disk=True), []
    if len(sources) > 1 and sources[1] is not None:
        own = DataOptions(images=options.images, date_order=options.date_order)
        valid = read_dataset(sources[1], own, data.layout, on_disk=True)
        later = [_first_part(valid, (VALID, TEST), options, "Validating")]
    if data.parts is None or options.all_rows:
        return [data, *later]
    has_valid = len(sources) > 1 and (data.parts == TRAIN).any() and (data.parts == VALID).any()
    used = data.parts == TRAIN if has_valid else data.parts != TEST
    if not used.any():
        raise UserError(
            f"{data.source}: column {data.layout['split']!r} marks every row as a test row. "
            "Pass --all-rows to train on them."
        )
    if has_valid and not later:
        later = [data.take(np.flatnonzero(data.parts == VALID))]
    _log_choice("Training", data, used, "training" if has_valid else "training or validation")
    return [_without_other_rows(data, used), *later]


def read_test_rows(given: Any, options: DataOptions, layout: dict[str, Any]) -> Dataset:
    """The file's test rows; else its validation rows; else all."""
    data = read_dataset(given, options, layout, on_disk=True)
    return _first_part(data, (TEST, VALID), options, "Evaluating")


def _first_part(data: Dataset, parts: Sequence[int], options: DataOptions, verb: str) -> Dataset:
    for part in () if data.parts is None or options.all_rows else parts:
        if (used := np.asarray(data.parts == part)).any():
            _log_choice(verb, data, used, NAMES[part])
            return data.take(np.flatnonzero(used))
    return data


def _log_choice(verb: str, data: Dataset, used: np.ndarray, part: str) -> None:
    if not used.all():
        counts = f"{used.sum():,} {part} rows of {len(used):,}"
        logger.info("%s on the %s; --all-rows takes them all.", verb, counts)


def _without_other_rows(data: Dataset, used: np.ndarray) -> Dataset:
    """As if the other rows were in another file: tags that only they have are not learned."""
    kept = data.take(np.flatnonzero(used))
    assert data.targets is not None and kept.targets is not None
    if not data.targets.schema.is_tags:
        return kept
    own = np.flatnonzero((kept.targets.counts() > 0) | (data.targets.counts() == 0))
    return replace(kept, targets=kept.targets.select(own))
