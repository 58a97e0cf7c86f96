"""From cache shards in any order to the rows of one data set, in tasks."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.features.images.shards import Manifest, Shard
from labelfleet.orchestrator.storage.fingerprint import fingerprint
from labelfleet.workers.features import Features

SHARD_BYTES = 2**25
FILES_READ_AHEAD = 4


def assemble(manifests: Sequence[Manifest], digests: Sequence[str], engine: Engine) -> Features:
    """The features of several backbones, side by side. The manifests must have every digest."""
    loaded = [_load(manifest, digests, engine) for manifest in manifests]
    features, places = loaded[0]
    name = fingerprint([manifest.key for manifest in manifests], "".join(digests))
    if len(loaded) == 1 and np.array_equal(places, np.arange(len(places))):
        return replace(features, name=name)
    row_shape = (*features.row_shape[:-1], sum(one.row_shape[-1] for one, _ in loaded))
    spans = _spans(len(digests), row_shape)
    calls = (([(one, places[span]) for one, places in loaded],) for span in spans)
    shards = list(engine.keep(gather_rows, calls, len(spans), gpu=False))
    sizes = tuple(span.stop - span.start for span in spans)
    parts = tuple(own for one, _ in loaded for own in one.parts)
    return Features(shards, sizes, row_shape, engine.fetch, parts, name=name)


def _load(
    manifest: Manifest, digests: Sequence[str], engine: Engine
) -> tuple[Features, np.ndarray]:
    """The rows grouped by shard, so that each file is read about once; and where each row went."""
    shard, place = manifest.locate(digests)
    used, first, inverse = np.unique(shard, return_index=True, return_inverse=True)
    order = np.argsort(first[inverse], kind="stable")
    locations = list(manifest.shards)
    manifest.cache.used.update(files := [locations[number] for number in used])
    sample = Shard.read(files[0])
    spans = _spans(len(order), sample.values.shape[1:])

    def pieces(rows: np.ndarray) -> list[tuple[str, np.ndarray]]:
        runs = np.split(rows, np.flatnonzero(np.diff(shard[rows])) + 1)
        return [(locations[shard[run[0]]], place[run]) for run in runs]

    calls = ((pieces(order[span]),) for span in spans)
    shards = list(engine.map_files(files, load_rows, calls, len(spans), keep=True))
    sizes = tuple(span.stop - span.start for span in spans)
    parts = (sample.parts,) if sample.parts else ()
    return Features(shards, sizes, sample.values.shape[1:], engine.fetch, parts), np.argsort(order)


def _spans(rows: int, row_shape: tuple[int, ...]) -> list[slice]:
    """They follow from the shape alone, since a neural head's batches follow from them."""
    step = max(1, SHARD_BYTES // (2 * int(np.prod(row_shape))))
    return list(itertools.starmap(slice, itertools.pairwise([*range(0, rows, step), rows])))


def load_rows(pieces: Sequence[tuple[str, np.ndarray]], *, device: str) -> np.ndarray:
    def read(piece: tuple[str, np.ndarray]) -> np.ndarray:
        return Shard.read(piece[0]).values[piece[1]]

    return np.concatenate(list(storage.in_parallel(read, pieces, FILES_READ_AHEAD)))


def gather_rows(sources: Sequence[tuple[Features, np.ndarray]], *, device: str) -> np.ndarray:
    return np.concatenate([features.take(rows) for features, rows in sources], axis=-1)
