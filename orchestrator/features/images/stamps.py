"""Knowing that a file is unchanged without reading it."""

import hashlib
import io
import os
import posixpath
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from pyarrow import fs

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.features.cache import DIGESTS, Cache

# A file changed this lately could change again without a new time stamp.
SETTLED_NANOSECONDS = 100_000_000
SETTLED_OBJECT_SECONDS = 900  # S3 refuses clients whose clock is further off
LISTED_FROM = 200  # objects wanted from one folder; a listing gives a thousand in one request


class Stamp(NamedTuple):
    size: int = 0
    version: str = ""  # changes whenever the file does; empty if nothing can be relied on


def file_stamps(paths: Sequence[str]) -> Iterator[Stamp]:
    uris = list(filter(storage.is_uri, paths))
    objects = {
        f"{folder}/{name}": _object_stamp(found)
        for folder, wanted in Counter(map(posixpath.dirname, uris)).items()
        if wanted >= LISTED_FROM
        for name, found in storage.list_files(folder).items()
    }
    rest = [uri for uri in uris if uri not in objects]
    objects |= zip(rest, map(_object_stamp, storage.in_parallel(storage.info, rest)), strict=True)
    return (objects.get(path) or _local_stamp(path) for path in paths)


def _object_stamp(found: fs.FileInfo) -> Stamp:
    """The store sets an object's time whenever it is written."""
    if not found.mtime_ns or time.time() - found.mtime_ns / 1e9 < SETTLED_OBJECT_SECONDS:
        return Stamp(found.size or 0)
    return Stamp(found.size, f"{found.size} {found.mtime_ns}")


def _local_stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return Stamp()
    # Programs can put back the time of modification, but not that of change.
    if time.time_ns() - status.st_ctime_ns < SETTLED_NANOSECONDS:
        return Stamp(status.st_size)
    facts = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return Stamp(status.st_size, str(facts))


class ScanMemo:
    """What earlier scans found in `paths`, from files of the cache that each serve some folders.

    Losing such a file only costs reading its images again.
    """

    def __init__(self, paths: Sequence[str], found: np.dtype, version: int, cache: Cache) -> None:
        self.cache = cache
        self.records = np.zeros(len(paths), [("path", "S16"), ("stamp", "S16"), ("found", found)])
        self.records["path"] = [_hashed(path) for path in paths]
        stamps = (stamp.version for stamp in file_stamps(paths))
        self.records["stamp"] = [_hashed(f"{version} {one}") if one else b"" for one in stamps]
        folders = {folder: _hashed(folder)[0] for folder in set(map(os.path.dirname, paths))}
        self.pages = np.fromiter((folders[os.path.dirname(path)] for path in paths), np.uint8)
        self.known = np.zeros(len(paths), bool)
        for page in np.unique(self.pages):
            if len(stored := self._read(page)):
                rows = np.flatnonzero(self.pages == page)
                places = np.searchsorted(stored["path"], self.records["path"][rows])
                match, own = stored[places.clip(max=len(stored) - 1)], self.records[rows]
                same = (match["path"] == own["path"]) & (match["stamp"] == own["stamp"])
                self.records[rows[same]], self.known[rows[same]] = match[same], True

    def _read(self, page: int) -> np.ndarray:
        with suppress(OSError, ValueError, EOFError):
            location = storage.join(self.cache.folder, DIGESTS, f"{page:02x}.npy")
            stored = np.load(io.BytesIO(storage.read_bytes(location)))
            if stored.dtype == self.records.dtype:
                return stored
        return self.records[:0]

    def save(self, rows: np.ndarray) -> None:
        """Store `records` of `rows`, whose `found` the caller has filled in."""
        rows = rows[self.records["stamp"][rows] != b""]
        for page in np.unique(self.pages[rows]):
            merged = np.concatenate(
                [self.records[rows[self.pages[rows] == page]], self._read(page)]
            )
            np.save(content := io.BytesIO(), merged[np.unique(merged["path"], True)[1]])
            location = storage.join(self.cache.writable(DIGESTS), f"{page:02x}.npy")
            storage.write_bytes(location, content.getvalue())


def _hashed(text: str) -> bytes:
    return hashlib.blake2b(os.fsencode(text), digest_size=16).digest()
