"""An evaluation file's targets, in the terms of a run."""

import logging

import numpy as np
from scipy import sparse

from labelfleet.orchestrator.data.cells import listing
from labelfleet.workers.errors import UserError
from labelfleet.workers.targets import UNKNOWN, Schema, Targets

logger = logging.getLogger(__name__)


def align_targets(targets: Targets, schema: Schema) -> Targets:
    """`targets` in the order of `schema`, matched by name.

    Tags that the run never saw follow its last tag, and classes follow their target's last class,
    so that they count as misses.
    """
    if targets.schema.is_tags != schema.is_tags:
        kinds = ["one class for each target", "tags"]
        raise UserError(
            f"The run predicts {kinds[schema.is_tags]}, but the file holds "
            f"{kinds[targets.schema.is_tags]}. Check --labels and --targets."
        )
    aligned, unseen = (_align_tags if schema.is_tags else _align_classes)(targets, schema)
    if unseen:
        logger.warning(
            "The run never saw %s of this file's %s, which count as misses: %s.",
            f"{len(unseen):,}",
            "labels" if schema.is_tags else "classes",
            listing(unseen),
        )
    return aligned


def _align_tags(targets: Targets, schema: Schema) -> tuple[Targets, list[str]]:
    own, known = targets.schema.names, set(schema.names)
    used = targets.counts() > 0
    unseen = [name for name, occurs in zip(own, used, strict=True) if occurs and name not in known]
    names = [*schema.names, *unseen]
    place = {name: index for index, name in enumerate(names)}
    places = np.array([place.get(name, -1) for name in own], np.int32)

    def moved(matrix: sparse.csr_array) -> sparse.coo_array:
        rows, columns = matrix.nonzero()
        kept = places[columns] >= 0
        entries = (np.ones(kept.sum(), bool), (rows[kept], places[columns[kept]]))
        return sparse.coo_array(entries, shape=(len(targets), len(names)))

    return Targets.from_tags(names, moved(targets.positives), moved(targets.unknown)), unseen


def _align_classes(targets: Targets, schema: Schema) -> tuple[Targets, list[str]]:
    own = targets.schema
    assert own.classes is not None and schema.classes is not None
    if absent := [name for name in schema.names if name not in own.names]:
        raise UserError(f"The file has no column for the run's targets {listing(absent)}.")
    codes, unseen, classes, columns = targets.codes(), [], [], []
    for name, known in zip(schema.names, schema.classes, strict=True):
        index = own.names.index(name)
        place = {value: position for position, value in enumerate(known)}
        for code in np.unique(codes[:, index]):
            if code != UNKNOWN and (value := own.classes[index][code]) not in place:
                place[value] = len(place)
                unseen.append(f"{name}={value}")
        # The last entry is where UNKNOWN, -1, points.
        places = np.array([*(place.get(value, UNKNOWN) for value in own.classes[index]), UNKNOWN])
        columns.append(places[codes[:, index]])
        classes.append(tuple(place))
    return Targets.from_codes(
        Schema(schema.names, tuple(classes)), np.column_stack(columns)
    ), unseen
