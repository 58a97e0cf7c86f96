"""Columns that would flatter a model: ids of entities that repeat, and copies of a target."""

import hashlib
import os

import numpy as np

from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.data.columns import kinds, names
from labelfleet.orchestrator.data.columns.names import is_named
from labelfleet.orchestrator.data.columns.roles import Roles
from labelfleet.orchestrator.data.sheet import Sheet
from labelfleet.workers.targets import Targets

_FEWEST_ROWS = 20  # in fewer, a column may equal a target by chance
_FEWEST_MATCHES = 5  # of rows outside a column's commonest value, for the same reason


def _weights(size: int) -> np.ndarray:
    """Whole numbers whose sums are exact as floats, so that a sum identifies a set."""
    return np.random.default_rng(0).integers(1, 2**53 // max(size, 1), size).astype(float)


def _label_sets(targets: Targets) -> np.ndarray:
    """(rows,) a number that rows with the same labels share."""
    return np.asarray(targets.positives @ _weights(targets.schema.n_outputs))


def find_group(sheet: Sheet, roles: Roles, targets: Targets, rows: np.ndarray | None) -> str | None:
    """The id column whose values name something that has several rows, such as a customer."""
    found = {}
    for name in dict.fromkeys(filter(None, [*roles.entities, roles.id])):
        is_entity = is_named(f"id|{names.GROUP}|{names.ENTITY}", name)
        is_other_id = is_named(names.ID, name) and not is_named(
            f"{names.INDEX}|{names.KIND_ID}", name
        )
        if name == roles.image or not (is_entity or is_other_id):
            continue
        if not cells.is_scalar(sheet.held(name)):
            continue
        codes = sheet.distinct(name)[1]
        codes = codes if rows is None else np.unique(codes[rows], return_inverse=True)[1]
        # A `group` with few values is a trial's arm, and a `store_id` with few is a category.
        fewest = 20 if not is_entity else 6 if is_named(names.ID, name) else 10
        if fewest <= codes.max() + 1 < len(codes) and not _is_copy(codes, targets, is_entity):
            found[name] = codes
    # Keeping customers together also keeps their orders together.
    widest = [n for n in found if not any(_lies_within(found[n], o) for o in found.values())]
    if len(widest) < 2:
        return next(iter(widest), None)
    labels = _label_sets(targets)
    return max(widest, key=lambda name: _agreement(found[name], labels))


def _is_copy(codes: np.ndarray, targets: Targets, is_entity: bool) -> bool:
    """A `breed_id` beside the label `breed` would put each class on one side of a split."""
    sums = frozenset(np.bincount(codes, _weights(len(codes))))
    return not is_entity and sums in _partitions(targets, with_label_sets=False)


def _lies_within(inner: np.ndarray, outer: np.ndarray) -> bool:
    owner = np.zeros(inner.max() + 1, outer.dtype)
    owner[inner] = outer
    return bool(outer.max() < inner.max() and (owner[inner] == outer).all())


def _agreement(codes: np.ndarray, labels: np.ndarray) -> float:
    """The share of rows that have the labels of the row before them in their group."""
    order = np.argsort(codes, kind="stable")
    return float(np.mean((np.diff(codes[order]) == 0) & (np.diff(labels[order]) == 0)))


def group_codes(source: str, sheet: Sheet, name: str) -> np.ndarray:
    """Hashes, so that a group has one code in every file. A blank cell is a group of its own."""

    def hashed(text: str) -> int:
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 2

    distinct, places = sheet.distinct(name)
    values = map(cells.category_name, cells.each(distinct))
    own = (-1 if kinds.meaning(v) in ("blank", "unknown") else hashed(v) for v in values)
    codes = np.fromiter(own, np.int64, len(distinct))[places]
    blank = np.flatnonzero(codes < 0)
    codes[blank] = hashed(f"{os.path.basename(source)!a} {sheet.rows}") + blank
    return codes


def _partitions(targets: Targets, with_label_sets: bool = True) -> dict[frozenset[float], str]:
    """Each way in which the targets part the rows, as the sums of the parts' row weights."""
    weights, schema = _weights(len(targets)), targets.schema
    sums = np.asarray(targets.positives.T @ weights)
    if not schema.is_tags:
        spans = zip(schema.names, schema.offsets, schema.offsets[1:], strict=False)
        return {frozenset(sums[start:stop]) - {0.0}: name for name, start, stop in spans}
    known = weights.sum() - targets.unknown.T @ weights
    pairs = zip(schema.names, sums, known - sums, strict=True)
    found = {frozenset([present, absent]) - {0.0}: name for name, present, absent in pairs}
    found[frozenset(sums) - {0.0}] = ""  # one class a row
    if with_label_sets:
        codes = np.unique(_label_sets(targets), return_inverse=True)[1]
        found[frozenset(np.bincount(codes, weights))] = ""
    return found


def copies_of_targets(sheet: Sheet, columns: list[str], targets: Targets) -> list[str]:
    """Those of `columns` whose values correspond one to one to a target's, or to the label sets."""
    targets = targets if sheet.held_rows is None else targets.take(sheet.held_rows)
    columns = [n for n in columns if n in sheet.columns and cells.is_scalar(sheet.columns[n])]
    few = [
        n for n in columns if len(sheet.columns[n][:2000].unique()) < min(len(targets), 2000) * 0.9
    ]
    partitions, weights, copies = _partitions(targets) if few else {}, _weights(len(targets)), []
    for name in few:
        coded = cells.Coded.of(sheet.columns[name])
        sums = np.bincount(coded.codes, weights)
        filled = [total for total, value in zip(sums, coded.values, strict=True) if value]
        target = partitions.get(frozenset(sums), partitions.get(frozenset(filled)))
        others = len(targets) - coded.counts().max()
        is_certain = len(targets) >= _FEWEST_ROWS and others >= _FEWEST_MATCHES
        if target is not None and others and (is_certain or target == name):
            copies.append(name)
    return copies
