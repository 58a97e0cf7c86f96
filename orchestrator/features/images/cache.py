"""Features on disk, found by an image's content.

`features/KEY/` holds immutable shards for one way of computing features, so any number of runs
can share a cache with no lock. A shard is a NumPy archive, whose checksums reveal damage.
"""

import io
import json
import logging
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.storage.archives import DAMAGE
from labelfleet.orchestrator.storage.fingerprint import fingerprint

log = logging.getLogger(__name__)

FEATURES, DIGESTS = "features", "digests"
SHARDS_READ_AHEAD = 4


@dataclass(frozen=True)
class Shard:
    digests: Sequence[str]
    values: np.ndarray
    parts: tuple[int, ...]


class CacheEntry:
    """The shards of one key."""

    def __init__(self, cache: str, description: dict[str, Any]) -> None:
        self.description = description
        self.folder = storage.join(cache, FEATURES, fingerprint(description))
        self.shard_of: dict[str, str] = {}  # the shard of each digest
        self.indexed: set[str] = set()

    def index(self, wanted: Iterable[str]) -> dict[str, str]:
        """The shard that holds each of the digests `wanted`, if one does."""
        listed = storage.list_files(self.folder)
        names = [name for name in listed if name.endswith(".npz") and name not in self.indexed]
        for name, digests in zip(names, storage.in_parallel(self._digests, names), strict=True):
            if digests:
                self.indexed.add(name)
                self.shard_of |= dict.fromkeys(digests, name)
        return {digest: self.shard_of[digest] for digest in wanted if digest in self.shard_of}

    def shards(self, wanted: Iterable[str]) -> Iterator[Shard]:
        names = sorted(set(self.index(wanted).values()))
        return filter(None, storage.in_parallel(self._read, names, SHARDS_READ_AHEAD))

    def _digests(self, name: str) -> Sequence[str]:
        """From the start and the end of the file alone, unless that fails."""
        with suppress(*DAMAGE), storage.open_input(storage.join(self.folder, name)) as file:
            return list(_members(file, "digests")[0].tolist())
        shard = self._read(name)
        return shard.digests if shard else ()

    def _read(self, name: str) -> Shard | None:
        location = storage.join(self.folder, name)
        try:  # apart from parsing, lest a network's failure pass for damage
            content = storage.read_bytes(location)
        except FileNotFoundError:  # another process cleared the cache
            return None
        try:
            digests, values, parts = _members(io.BytesIO(content), "digests", "values", "parts")
        except DAMAGE:
            log.warning("The cache shard %s is damaged; its images are computed again.", location)
            storage.delete(location)
            return None
        return Shard(digests.tolist(), values, tuple(parts.tolist()))

    def write(self, shard: Shard) -> None:
        about = storage.join(self.folder, "about.json")
        if not storage.is_file(about):
            storage.write_bytes(about, json.dumps(self.description).encode())
        name = f"{fingerprint(shard.digests)}-{len(shard.digests)}.npz"
        content = io.BytesIO()
        np.savez(content, digests=shard.digests, values=shard.values, parts=shard.parts)
        storage.write_bytes(storage.join(self.folder, name), content.getvalue())


def _members(file: Any, *names: str) -> list[np.ndarray]:
    with zipfile.ZipFile(file) as archive:
        return [np.load(io.BytesIO(archive.read(f"{name}.npy"))) for name in names]


def describe_cache(cache: str) -> list[dict[str, Any]]:
    """For each key: what shaped its features, and how many images and bytes it holds."""
    root, entries = storage.join(cache, FEATURES), []
    for name in storage.list_files(root, recursive=True):
        if name.endswith("/about.json"):
            files = storage.list_files(storage.parent(storage.join(root, name)))
            shards = {name: file.size for name, file in files.items() if name.endswith(".npz")}
            images = sum(int(name.removesuffix(".npz").rpartition("-")[2]) for name in shards)
            about = json.loads(storage.read_bytes(storage.join(root, name)))
            entries.append(about | {"images": images, "bytes": sum(shards.values())})
    return entries


def clear_cache(cache: str) -> int:
    """Delete the files that a cache writes, and no others; the bytes freed."""
    freed = 0
    for part, pattern in _OWN_FILES.items():
        for name, file in storage.list_files(storage.join(cache, part), recursive=True).items():
            if re.fullmatch(rf"{pattern}(\.\w+\{storage.PARTIAL_SUFFIX})?", name):
                storage.delete(storage.join(cache, part, name))
                freed += file.size
    return freed


_OWN_FILES = {
    FEATURES: r"[0-9a-f]{32}/(about\.json|[0-9a-f]{32}-\d+\.npz)",
    DIGESTS: r"[0-9a-f]{2}\.json",
}
