"""The rows to learn from, read and checked before any expensive work."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from orchestrator import storage
from orchestrator.config.effect import check_keys_for_data
from orchestrator.config.recipe import Recipe
from orchestrator.data.alignment import align_targets
from orchestrator.data.dataset import Dataset
from orchestrator.data.options import DataOptions
from orchestrator.data.reading import read_dataset
from orchestrator.data.table_encoder import TableEncoder
from orchestrator.features.image_check import usable_images
from orchestrator.pipeline.splitting import FEWEST_GROUPS, join_groups, repeated_rows
from orchestrator.scoring.counts import known_targets
from workers.errors import UserError
from workers.features import Matrix, stack
from workers.targets import Targets

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Problem:
    """The rows of DATA, then those of --valid. Either `paths` or `table` is set."""

    data: Dataset  # DATA as it was read
    ids: list[str]
    targets: Targets
    groups: np.ndarray  # rows that share a named group or an image have one number
    named_groups: np.ndarray | None  # as in `Dataset.groups`
    valid: np.ndarray | None
    paths: list[str] | None
    digests: list[str]
    encoder: TableEncoder | None
    table: Matrix | None
    skipped: list[str]  # ids of images that could not be read
    familiar: np.ndarray | None = None  # rows whose group a fine-tuned backbone has seen

    def counts(self) -> dict[str, Any]:
        """Of the file, as `inspect` gives them."""
        targets = _targets(self.data)
        return {
            "rows": len(targets),
            "labels": len(targets.schema.names),
            "assignments": int(targets.positives.nnz),
        }


def read_problem(
    source: storage.Location,
    recipe: Recipe,
    columns: DataOptions,
    cache: str,
    valid: storage.Location | None = None,
    skip_bad_images: bool = False,
    keep_source: bool = False,
) -> Problem:
    """Without `keep_source`, `data.table` is dropped: it can take twice the memory of `table`."""
    problem = _read(source, recipe, columns, cache, valid, skip_bad_images)
    if not keep_source:
        problem = replace(problem, data=replace(problem.data, table=None))
    pa.default_memory_pool().release_unused()
    return problem


def _read(
    source: storage.Location,
    recipe: Recipe,
    columns: DataOptions,
    cache: str,
    valid: storage.Location | None,
    skip_bad_images: bool,
) -> Problem:
    data = read_dataset(source, columns)
    _check_learnable(data)
    is_tags = _targets(data).schema.is_tags
    check_keys_for_data(recipe, has_images=data.images is not None, is_tags=is_tags)
    files = [data]
    if valid is not None:
        files.append(read_dataset(valid, DataOptions(images=columns.images), data.layout))
    checked = [usable_images(file, cache, skip_bad_images) for file in files]
    skipped = [
        file.ids[row]
        for file, (rows, _) in zip(files, checked, strict=True)
        for row in np.setdiff1d(np.arange(len(file)), rows)
    ]
    usable = [
        file if len(rows) == len(file) else file.take(rows)
        for file, (rows, _) in zip(files, checked, strict=True)
    ]
    problem = assemble(usable, [digests for _, digests in checked])
    return replace(problem, data=data, skipped=skipped, familiar=familiar_rows(problem, recipe))


def assemble(files: list[Dataset], digests: list[list[str]]) -> Problem:
    """From training rows and, if there is a second file, validation rows."""
    if len(files) > 1:
        apart = _apart(files[0], files[1], *digests)
        files = [files[0].take(apart), files[1]]
        digests = [digests[0] and [digests[0][row] for row in apart], digests[1]]
    first = files[0]
    encoder = None if first.table is None else TableEncoder.fit(first.table)
    table = encoder and stack([encoder.transform(file.table) for file in files])
    paths = None if encoder else [path for file in files for path in file.images or ()]
    joined = [digest for part in digests for digest in part]
    ids = [one for file in files for one in file.ids]
    copies = joined if table is None else repeated_rows(table)
    parts = [file.groups for file in files if file.groups is not None]
    named = np.concatenate(parts) if len(parts) == len(files) else None
    return Problem(
        data=first,
        ids=ids,
        targets=_joined_targets(files),
        groups=join_groups(len(ids), copies, named),
        named_groups=named,
        valid=np.arange(len(ids)) >= len(first) if len(files) > 1 else None,
        paths=paths,
        digests=joined,
        encoder=encoder,
        table=table,
        skipped=[],
    )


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


def _apart(train: Dataset, valid: Dataset, own: list[str], theirs: list[str]) -> np.ndarray:
    """The training rows that share neither an image nor a group with the validation rows."""
    shared = np.isin(own, theirs) if own else np.zeros(len(train), bool)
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


def familiar_rows(problem: Problem, recipe: Recipe) -> np.ndarray | None:
    """A backbone's scores for the rows that tuned it are too sure to set thresholds or report."""
    settings = recipe.features
    tuned = [name for name in settings.backbone if settings.weights or storage.is_folder(name)]
    if problem.paths is None or not tuned:
        return None
    from orchestrator.features.weights import load_pretrained

    seen = np.zeros(len(problem.ids), bool)
    for backbone in (load_pretrained(name, recipe.features) for name in tuned):
        seen |= np.isin(problem.digests, list(backbone.seen_digests))
        if problem.named_groups is not None:
            seen |= np.isin(problem.named_groups, list(backbone.seen_groups))
    seen = np.isin(problem.groups, problem.groups[seen])
    free = ~seen if problem.valid is None else ~seen & problem.valid
    if len(np.unique(problem.groups[free])) < FEWEST_GROUPS and seen.any():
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
