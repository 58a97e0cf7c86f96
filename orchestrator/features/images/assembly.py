"""Shards in any order, gathered into the rows of one data set."""

import os
import tempfile
from collections.abc import Sequence

import numpy as np

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.features.images.cache import Shard
from labelfleet.workers.features import Features, Parts

SHARD_BYTES = 2**25
# Larger feature sets wait in a temporary file, which the system pages in as it is read.
LARGEST_IN_MEMORY = 2**30


class Assembly:
    def __init__(self, digests: Sequence[str]) -> None:
        self.size = len(digests)
        self.missing: dict[str, list[int]] = {}
        for row, digest in enumerate(digests):
            self.missing.setdefault(digest, []).append(row)
        self.values: np.ndarray = np.zeros(0, np.float16)
        self.parts: tuple[int, ...] = ()

    def add(self, shard: Shard) -> None:
        if not self.values.size:
            self.values, self.parts = _allocate((self.size, *shard.values.shape[1:])), shard.parts
        for digest, values in zip(shard.digests, shard.values, strict=True):
            for row in self.missing.pop(digest, ()):
                self.values[row] = values


def join(assemblies: Sequence[Assembly]) -> Features:
    """The features of several backbones, side by side."""
    values = assemblies[0].values
    if len(assemblies) > 1:
        values = _allocate((len(values), sum(one.values.shape[1] for one in assemblies)))
        np.concatenate([one.values for one in assemblies], axis=1, out=values)
    return sharded(values, tuple(one.parts for one in assemblies if one.parts))


def sharded(values: np.ndarray, parts: Parts = ()) -> Features:
    step = max(1, SHARD_BYTES // values[0].nbytes)
    shards = [values[start : start + step] for start in range(0, len(values), step)]
    return Features(shards, tuple(map(len, shards)), values.shape[1:], parts=parts)


def _allocate(shape: tuple[int, ...]) -> np.ndarray:
    size = 2 * int(np.prod(shape))
    if size <= LARGEST_IN_MEMORY:
        return np.zeros(shape, np.float16)
    with tempfile.TemporaryFile() as file:
        if hasattr(os, "posix_fallocate"):  # a full disk is then an error here, not a later crash
            try:
                os.posix_fallocate(file.fileno(), 0, size)
            except OSError as error:
                place = f"{size / 1e9:.1f} GB of features to {tempfile.gettempdir()} (TMPDIR)"
                raise storage.no_space(place, error) from error
        return np.asarray(np.memmap(file, np.float16, "w+", shape=shape))
