"""What `inspect` says about a data set."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from labelfleet.orchestrator.data import cells, splits
from labelfleet.orchestrator.data.columns.feature_columns import kinds_of
from labelfleet.orchestrator.data.dataset import Dataset
from labelfleet.orchestrator.data.image_files import Listings, identical_files
from labelfleet.orchestrator.data.texts import Texts
from labelfleet.workers.targets import Targets

SHOWN = 10  # entries of each list
TAIL_BOUNDS = (0, 1, 9, 99)  # the most rows of a label in each band but the last
PAIR_LABELS = 1000  # pairs are sought among this many of the commonest labels
PAIR_TARGETS = 100


def summarize(data: Dataset) -> dict[str, Any]:
    """JSON. For multi-dimensional data, `labels` counts the targets."""
    targets = data.targets
    assert targets is not None
    per_row = np.diff(targets.positives.indptr)
    summary: dict[str, Any] = {
        "source": data.source,
        "format": data.layout.get("format"),
        "task": "multi-label" if targets.schema.is_tags else "multi-dimensional",
        "rows": len(data),
        "labels": len(targets.schema.names),
        "assignments": int(targets.positives.nnz),
        "cardinality": float(per_row.mean()),
        "rows_without_labels": int((per_row == 0).sum()),
        "unknown_cells": int(targets.unknown.nnz),
        "groups": None if data.groups is None else len(np.unique(data.groups)),
        "parts": None if data.parts is None else splits.count(data.parts),
        "features": None if data.table is None else int(data.table.shape[1]),
        "images": None if data.images is None else _check_images(Texts.of(data.images), data.ids),
        "long_tail": _long_tail(targets.counts()),
    }
    if targets.schema.is_tags:
        summary |= {"commonest": _commonest(targets), "dependent_pairs": _tag_pairs(targets)}
    else:
        summary |= {"targets": _classes(targets), "dependent_pairs": _target_pairs(targets)}
    columns = ("id", "image", "labels", "separator", "targets", "group", "fold", "split", "unused")
    kinds = kinds_of(data.layout.get("features") or {})
    return summary | {"columns": {key: data.layout.get(key) for key in columns} | {"kinds": kinds}}


def _long_tail(counts: np.ndarray) -> dict[str, int]:
    """How many labels, or classes, have so many rows."""
    bands = np.bincount(np.searchsorted(TAIL_BOUNDS, counts), minlength=len(TAIL_BOUNDS) + 1)
    return dict(zip(["0", "1", "2-9", "10-99", "100+"], bands.tolist(), strict=True))


def _commonest(targets: Targets) -> list[dict[str, Any]]:
    counts = targets.counts()
    ranked = np.argsort(-counts, kind="stable")[:SHOWN]
    return [{"label": targets.schema.names[i], "rows": int(counts[i])} for i in ranked if counts[i]]


def _classes(targets: Targets) -> list[dict[str, Any]]:
    schema, counts = targets.schema, targets.counts()
    assert schema.classes is not None
    found = []
    for index, (name, classes) in enumerate(zip(schema.names, schema.classes, strict=True)):
        own = counts[schema.offsets[index] : schema.offsets[index + 1]].tolist()
        found.append({"target": name, "classes": dict(zip(classes, own, strict=True))})
    return found


def _tag_pairs(targets: Targets) -> list[dict[str, Any]]:
    """By the phi coefficient, over the rows where both labels are known."""
    counts = targets.counts()
    chosen = np.argsort(-counts, kind="stable")[:PAIR_LABELS]
    chosen = chosen[counts[chosen] >= 5]  # rarer labels coincide by chance
    present = targets.positives[:, chosen].astype(np.int32)
    unknown = targets.unknown[:, chosen].astype(np.int32)
    gaps = unknown.sum(axis=0)
    both = (present.T @ present).toarray().astype(float)
    first = counts[chosen, None] - (present.T @ unknown).toarray().astype(float)
    rows = len(targets) - gaps[:, None] - gaps + (unknown.T @ unknown).toarray()
    spread = np.sqrt(first * first.T * (rows - first) * (rows - first.T))
    phi = (rows * both - first * first.T) / np.maximum(spread, 1)
    names = [targets.schema.names[index] for index in chosen]
    return [
        {"labels": [names[a], names[b]], "phi": float(phi[a, b]), "together": int(both[a, b])}
        for a, b in _strongest(phi)
    ]


def _target_pairs(targets: Targets) -> list[dict[str, Any]]:
    """By Cramér's V, which is the size of phi for two targets of two classes."""
    names, offsets = targets.schema.names[:PAIR_TARGETS], targets.schema.offsets
    present = targets.positives[:, : offsets[len(names)]].astype(np.int32)
    joint = sparse.coo_array(present.T @ present)
    owners, size = targets.schema.owners, len(names)
    one, other = owners[joint.row], owners[joint.col]
    # margins[c, t]: rows of class c whose target t is known
    margins = sparse.coo_array((joint.data, (joint.row, other)), (present.shape[1], size)).toarray()
    terms = joint.data.astype(float) ** 2 / margins[joint.row, other] / margins[joint.col, one]
    phi_squared = np.bincount(one * size + other, terms, size * size).reshape(size, size) - 1
    seen = np.array([(margins[offsets[t] : offsets[t + 1]] > 0).sum(axis=0) for t in range(size)])
    strength = np.sqrt(phi_squared.clip(0).round(12) / np.maximum(np.minimum(seen, seen.T) - 1, 1))
    return [
        {"labels": [names[a], names[b]], "cramers_v": float(strength[a, b])}
        for a, b in _strongest(strength)
    ]


def _strongest(strength: np.ndarray) -> list[tuple[int, int]]:
    first, second = np.nonzero(np.triu(strength, 1))
    ranked = np.argsort(-np.abs(strength[first, second]), kind="stable")[:SHOWN]
    return list(zip(first[ranked].tolist(), second[ranked].tolist(), strict=True))


def _check_images(paths: Texts, ids: Sequence[str]) -> dict[str, Any]:
    """Missing files, and rows with identical files. Nothing is decoded, and little is read."""
    distinct, codes = cells.encode(paths.column)
    files, listings = Texts(distinct, paths.prefix), Listings()
    exists = np.fromiter((listings.size(path) is not None for path in files), bool, len(files))
    missing, found = np.flatnonzero(~exists[codes]), np.flatnonzero(exists)
    same = np.arange(len(files), dtype=np.int32)  # the first file with each one's bytes
    for places in identical_files(list(files.take(found)), listings):
        same[found[places]] = found[places[0]]
    codes = same[codes]
    counts = np.bincount(codes)
    examples = (np.flatnonzero(codes == code) for code in np.flatnonzero(counts > 1)[:SHOWN])
    return {
        "found": len(paths) - len(missing),
        "missing": len(missing),
        "missing_examples": [ids[row] for row in missing[:SHOWN]],
        "duplicates": len(paths) - int(np.count_nonzero(counts)),
        "duplicate_examples": [[ids[row] for row in rows[:SHOWN]] for rows in examples],
    }
