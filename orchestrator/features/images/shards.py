"""Cached features, found by an image's content.

A *shard* is a file of some images' features. It never changes, so any number of runs can share a
cache with no lock. It is a NumPy archive, whose checksums reveal damage.
"""

import io
import json
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.features.cache import ABOUT, FEATURES, Cache
from labelfleet.orchestrator.storage.archives import DAMAGE
from labelfleet.orchestrator.storage.fingerprint import fingerprint
from labelfleet.workers.errors import UserError

DIGEST = np.dtype("S32")


class DamagedShard(UserError):
    """Its arguments are the shard's location, and the rest of the message."""


@dataclass(frozen=True)
class Shard:
    digests: Sequence[str]
    values: np.ndarray
    parts: tuple[int, ...]

    def write(self, folder: str) -> str:
        location = storage.join(folder, f"{fingerprint(self.digests)}-{len(self.digests)}.npz")
        content = io.BytesIO()
        np.savez(content, digests=self.digests, values=self.values, parts=self.parts)
        storage.write_bytes(location, content.getvalue())
        return location

    @classmethod
    def read(cls, location: str) -> "Shard":
        try:  # apart from parsing, so that a network's failure is not taken for damage
            content = storage.read_bytes(location)
        except (FileNotFoundError, PermissionError):
            raise DamagedShard(location, " is gone from the cache.") from None
        try:
            digests, values, parts = _members(io.BytesIO(content), "digests", "values", "parts")
        except DAMAGE:
            raise DamagedShard(location, " is damaged.") from None
        return cls(digests.tolist(), values, tuple(parts.tolist()))


class Manifest:
    """Which shard holds which image, for one way of computing features."""

    def __init__(self, cache: Cache, description: dict[str, Any]) -> None:
        self.cache, self.description = cache, description
        self.key = fingerprint(description)
        self.shards: dict[str, np.ndarray] = {}  # each location's digests
        self._sorted: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
        folder = storage.join(cache.folder, FEATURES, self.key)
        with suppress(PermissionError, NotADirectoryError):
            names = [name for name in storage.list_files(folder) if name.endswith(".npz")]
            locations = [storage.join(folder, name) for name in names]
            self.shards = dict(
                zip(locations, storage.in_parallel(_digests, locations), strict=True)
            )

    @cached_property
    def folder(self) -> str:
        """Where new shards go."""
        folder = self.cache.writable(FEATURES, self.key)
        if not storage.is_file(about := storage.join(folder, ABOUT)):
            storage.write_text(about, json.dumps(self.description))
        return folder

    def add(self, location: str, digests: Sequence[str]) -> None:
        self.shards[location], self._sorted = np.array(digests, DIGEST), None

    def drop(self, location: str) -> None:
        """Forget a damaged shard, and any that another process has deleted."""
        with suppress(OSError):
            storage.delete(location)
        present = storage.in_parallel(storage.is_file, self.shards)
        kept = [one for one, found in zip(self.shards, present, strict=True) if found]
        self.shards = {one: self.shards[one] for one in kept if one != location}
        self._sorted = None

    def locate(self, digests: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """For each digest: its shard's number among `shards`, or -1; and its place in the shard."""
        if self._sorted is None:
            # The last entry sorts after every digest, so that a search never runs off the end.
            held = np.concatenate([*self.shards.values(), np.array([b"~"], DIGEST)])
            starts = np.cumsum([0, *map(len, self.shards.values())])
            order = np.argsort(held, kind="stable")
            self._sorted = held[order], order, starts
        held, order, starts = self._sorted
        wanted = np.array(digests, DIGEST)
        found = np.searchsorted(held, wanted)
        shard = np.searchsorted(starts, order[found], side="right") - 1
        return np.where(held[found] == wanted, shard, -1), order[found] - starts[shard]


def _digests(location: str) -> np.ndarray:
    """From the start and the end of the file alone; none if it is damaged."""
    with suppress(*DAMAGE), storage.open_input(location) as file:
        return _members(file, "digests")[0].astype(DIGEST)
    return np.zeros(0, DIGEST)


def _members(file: Any, *names: str) -> list[np.ndarray]:
    with zipfile.ZipFile(file) as archive:
        return [np.load(io.BytesIO(archive.read(f"{name}.npy"))) for name in names]
