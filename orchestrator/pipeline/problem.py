"""The rows to learn from, read and checked before any expensive work."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.config.effect import check_keys_for_data
from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.data.alignment import align_targets
from labelfleet.orchestrator.data.dataset import Dataset, Images
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.selection import read_training_rows
from labelfleet.orchestrator.features.images.copies import copy_groups
from labelfleet.orchestrator.features.images.scan import usable_rows
from labelfleet.orchestrator.features.joining import CONV_WITH_COLUMNS
from labelfleet.orchestrator.features.tables.encoder import TableEncoder
from labelfleet.orchestrator.features.tables.encoding import (
    fit_encoder,
    row_digests,
)
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.orchestrator.methods.candidates import likeliest
from labelfleet.orchestrator.methods.linear import USUAL_ENTRIES
from labelfleet.orchestrator.methods.partitions import choose_labels
from labelfleet.orchestrator.methods.table import method_of
from labelfleet.orchestrator.pipeline.splitting import (
    FEWEST_GROUPS,
    RowConstraints,
    join_groups,
    repeated_rows,
)
from labelfleet.orchestrator.scoring.counts import known_targets
from labelfleet.workers.errors import UserError
from labelfleet.workers.targets import Targets

log = logging.getLogger(__name__)


IMAGE_WIDTH = 2000  # about that of a backbone's vectors


@dataclass(frozen=True)
class Problem:
    """The usable rows of DATA, then those of --valid."""

    data: Dataset  # DATA as it was read, without rows that it marks for validation or test
    files: list[Dataset]
    targets: Targets
    rows: RowConstraints
    named_groups: np.ndarray | None  # as in `Dataset.groups`
    encoder: TableEncoder | None
    digests: np.ndarray | None  # (rows,) of a table's rows
    skipped: Sequence[str] = ()  # ids of images that could not be read

    @property
    def ids(self) -> list[str]:
        return [one for file in self.files for one in file.ids]

    @cached_property
    def images(self) -> Images | None:
        return None if self.data.images is None else Images.of(self.files)

    def counts(self) -> dict[str, Any]:
        """Of the file, as `inspect` gives them."""
        targets = _targets(self.data)
        return {
            "rows": len(targets),
            "labels": len(targets.schema.names),
            "assignments": int(targets.positives.nnz),
        }

    def learned_targets(self, recipe: Recipe) -> Targets:
        targets, valid = self.targets, self.rows.valid
        if not targets.schema.is_tags:
            return targets
        seen = targets if valid is None else targets.take(np.flatnonzero(~valid))
        return targets.select(choose_labels(seen.counts(), recipe.labels, recipe.seed))

    def fit_seconds(self, recipe: Recipe) -> float:
        """The rough core-seconds of one fit. A bad base model, or too large a model, is refused."""
        targets, table = self.learned_targets(recipe), self.data.table
        width = (self.encoder.n_outputs if self.encoder else 0) + IMAGE_WIDTH * bool(self.images)
        is_sparse = self.encoder is not None and self.encoder.is_sparse and not self.images
        method = method_of(likeliest(recipe, targets, width, is_sparse))
        method.learner()
        method.check_memory(targets, width)
        filled = table.nnz // len(self.data) if isinstance(table, sparse.csr_array) else width
        return method.seconds(targets, min(filled, USUAL_ENTRIES) if is_sparse else filled)


def read_problem(
    sources: Sequence[Any],
    recipe: Recipe,
    columns: DataOptions,
    workspace: Workspace,
    skip_bad_images: bool = False,
) -> Problem:
    """`sources` are DATA and, unless it is missing or None, --valid."""
    files = read_training_rows(sources, columns)
    data = files[0]
    _check_learnable(data)
    is_tags = _targets(data).schema.is_tags
    check_keys_for_data(recipe, has_images=data.images is not None, is_tags=is_tags)
    if recipe.reads_maps and data.table is not None:
        raise UserError(CONV_WITH_COLUMNS)
    usable, skipped = [], []
    for file in files:
        kept, rows = usable_rows(file, workspace, skip_bad_images)
        usable.append(kept)
        skipped += [file.ids[row] for row in np.setdiff1d(np.arange(len(file)), rows)]
    problem = assemble(usable, workspace)
    has_text = problem.encoder is not None and problem.encoder.text_columns
    if recipe.features.text_encoder and "features.text_encoder" in recipe.given and not has_text:
        raise UserError("features.text_encoder has no effect without a text column; leave it out.")
    constraints = replace(problem.rows, seen_by_backbone=rows_seen_by_backbone(problem, recipe))
    pa.default_memory_pool().release_unused()
    return replace(problem, data=data, skipped=skipped, rows=constraints)


def assemble(files: list[Dataset], workspace: Workspace) -> Problem:
    """From training rows and, if there is a second file, validation rows."""
    if len(files) > 1:
        files = [files[0].take(_apart(*files)), files[1]]
    first, size = files[0], sum(map(len, files))
    encoder, digests, has_images = None, None, first.images is not None
    if first.table is not None:
        encoder = fit_encoder(first.table, workspace, beside_images=has_images)
    if encoder is not None and not has_images:  # a row with an image is known by its image
        digests = np.concatenate([row_digests(encoder, file.table, workspace) for file in files])
    valid = np.arange(size) >= len(first) if len(files) > 1 else None
    rows = RowConstraints(row_groups(files, digests), valid)
    return Problem(
        first, files, _joined_targets(files), rows, _named_groups(files), encoder, digests
    )


def row_groups(files: Sequence[Dataset], digests: np.ndarray | None) -> np.ndarray:
    """(rows,) one number for rows that belong together. `digests` are those of a table's rows."""
    copies = copy_groups(files) if digests is None else repeated_rows(digests)
    return join_groups(sum(map(len, files)), copies, _named_groups(files))


def _named_groups(files: Sequence[Dataset]) -> np.ndarray | None:
    parts = [file.groups for file in files if file.groups is not None]
    return np.concatenate(parts) if len(parts) == len(files) else None


def _targets(data: Dataset) -> Targets:
    assert data.targets is not None
    return data.targets


def _check_learnable(data: Dataset) -> None:
    targets = _targets(data)
    if not known_targets(targets).any():
        raise UserError(f"{data.source}: every target is blank, so there is nothing to learn.")
    if not targets.positives.nnz:
        raise UserError(f"{data.source}: no row has a label, so there is nothing to learn.")
    if len(data) < 2:
        raise UserError(f"{data.source} has one row; training needs at least two.")


def _apart(train: Dataset, valid: Dataset) -> np.ndarray:
    """The training rows that share neither an image nor a group with the validation rows."""
    shared = np.zeros(len(train), bool)
    if train.digests:
        own, theirs = np.split(copy_groups([train, valid]), [len(train)])
        shared = np.isin(own, theirs)
    if train.groups is not None and valid.groups is not None:
        shared |= np.isin(train.groups, valid.groups)
    if shared.all():
        raise UserError(f"{valid.source} holds every training image or group; it must be apart.")
    if shared.any():
        log.warning(
            "%d training rows share an image or a group with %s, and are left out of training.",
            *(shared.sum(), valid.source),
        )
    return np.flatnonzero(~shared)


def rows_seen_by_backbone(problem: Problem, recipe: Recipe) -> np.ndarray | None:
    """A backbone's scores for the rows that tuned it are too sure to set thresholds or report."""
    settings = recipe.features
    tuned = [name for name in settings.backbone if settings.weights or storage.is_folder(name)]
    if problem.images is None or not tuned:
        return None
    from labelfleet.orchestrator.features.images.weights import load_pretrained

    seen = np.zeros(len(problem.targets), bool)
    for backbone in (load_pretrained(name, recipe.features) for name in tuned):
        seen |= np.isin(problem.images.digests, list(backbone.seen_digests))
        if problem.named_groups is not None:
            seen |= np.isin(problem.named_groups, list(backbone.seen_groups))
    seen = np.isin(problem.rows.groups, problem.rows.groups[seen])
    free = ~seen if problem.rows.valid is None else ~seen & problem.rows.valid
    if len(np.unique(problem.rows.groups[free])) < FEWEST_GROUPS and seen.any():
        raise UserError(
            f"{settings.weights or tuned[0]} was fine-tuned on nearly all the rows that could "
            "validate it. Give --valid with images that it has not seen."
        )
    return seen if seen.any() else None


def _joined_targets(files: list[Dataset]) -> Targets:
    if len(files) == 1:
        return _targets(files[0])
    later = align_targets(_targets(files[1]), _targets(files[0]).schema)
    parts = [align_targets(_targets(files[0]), later.schema), later]
    return Targets(
        later.schema,
        sparse.vstack([part.positives for part in parts], format="csr"),
        sparse.vstack([part.unknown for part in parts], format="csr"),
    )
