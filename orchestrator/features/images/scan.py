"""Which images can be read, and the digest of each, before any expensive work."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from pyarrow import fs

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data.dataset import Dataset
from labelfleet.orchestrator.engines import progress
from labelfleet.orchestrator.features.images.cache import DIGESTS
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.workers.errors import UserError
from labelfleet.workers.vision.decoding import DECODER_VERSION, decode

log = logging.getLogger(__name__)

# A file changed this lately could change again without a new time stamp.
SETTLED_NANOSECONDS = 100_000_000
SETTLED_OBJECT_SECONDS = 900  # S3 refuses clients whose clock is further off


@dataclass(frozen=True)
class CheckedImages:
    digests: list[str]  # empty for a bad image
    problems: dict[int, str]  # by row


def content_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def check_images(paths: Sequence[str], cache: str | None = None) -> CheckedImages:
    """Read and decode every image, but for those that `cache` knows to be unchanged."""
    memo = _Memo(cache)
    objects = _objects(paths)
    stamps = {
        path: _object_stamp(objects[path]) if path in objects else _stamp(path) for path in paths
    }
    digests = {path: memo.get(path, stamp) for path, stamp in stamps.items()}
    new, problems = [path for path in digests if not digests[path]], {}
    with progress.track("Checking images", len(new)) as advance:
        checks = storage.in_parallel(_check, new, reading_threads(new[0]) if new else 1)
        for path, (digest, problem) in zip(new, checks, strict=True):
            digests[path] = digest
            if problem:
                problems[path] = problem
            else:
                memo.put(path, stamps[path], digest)
            advance(1)
    memo.save()
    by_row = {row: problems[path] for row, path in enumerate(paths) if path in problems}
    return CheckedImages([digests[path] for path in paths], by_row)


def usable_rows(data: Dataset, workspace: Workspace, skip: bool) -> tuple[Dataset, np.ndarray]:
    """The rows that can be used, with digests, and their numbers. Others need `skip`."""
    if data.images is None:
        return data, np.arange(len(data))
    checked = check_images(data.images, workspace.cache)
    lines = [f"  row {row + 1}: {data.images[row]}: {why}" for row, why in checked.problems.items()]
    summary = f"{data.source}: {len(lines)} of {len(data)} images cannot be read."
    if len(lines) == len(data):
        raise UserError("\n".join([f"{summary} Is --images DIR needed?", *lines[:10]]))
    if lines and not skip:
        raise UserError("\n".join([f"{summary} Mend them, or add --skip-bad-images.", *lines]))
    if lines:
        log.warning("%s", "\n".join([f"{summary} They are skipped.", *lines]))
    rows = np.flatnonzero([bool(digest) for digest in checked.digests])
    return replace(data, digests=checked.digests).take(rows), rows


def _check(path: str) -> tuple[str, str]:
    try:
        data = storage.read_bytes(path)
    except FileNotFoundError:
        return "", "no such file"
    except (OSError, ValueError) as error:
        if storage.is_uri(path):  # an outage, which --skip-bad-images must not take for bad images
            raise
        return "", str(error)
    try:
        decode(data, 32)
    except (OSError, ValueError) as error:
        return "", str(error) or "cannot be decoded"
    return content_digest(data), ""


def reading_threads(path: str) -> int:
    return max(os.cpu_count() or 1, storage.REQUESTS_AT_ONCE * storage.is_uri(path))


def sizes(paths: Sequence[str]) -> list[int]:
    objects = _objects(paths)
    return [(objects.get(path) or storage.info(path)).size or 0 for path in paths]


def _objects(paths: Sequence[str]) -> dict[str, fs.FileInfo]:
    """What object stores say of those of `paths` that they hold."""
    uris = list(filter(storage.is_uri, paths))
    return dict(zip(uris, storage.in_parallel(storage.info, uris), strict=True))


def _object_stamp(found: fs.FileInfo) -> str | None:
    """The store sets an object's time whenever it is written."""
    if not found.mtime_ns or time.time() - found.mtime_ns / 1e9 < SETTLED_OBJECT_SECONDS:
        return None
    return f"{DECODER_VERSION} {found.size} {found.mtime_ns}"


def _stamp(path: str) -> str | None:
    """What changes whenever the file does; None if nothing can be relied on."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    # Programs can put back the time of modification, but not that of change.
    if time.time_ns() - status.st_ctime_ns < SETTLED_NANOSECONDS:
        return None
    facts = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return f"{DECODER_VERSION} {facts}"


class _Memo:
    """Digests by path, in files by folder. Losing one only costs reading its images again."""

    def __init__(self, cache: str | None) -> None:
        self.cache = cache
        self.pages: dict[str, dict[str, list[str]]] = {}
        self.changed: set[str] = set()

    def _page(self, path: str) -> str:
        name = content_digest(os.fsencode(os.path.dirname(path)))[:2] + ".json"
        if name not in self.pages:
            self.pages[name] = {}
            with suppress(OSError, ValueError):
                if self.cache:
                    content = storage.read_bytes(storage.join(self.cache, DIGESTS, name))
                    self.pages[name] = json.loads(content)
        return name

    def get(self, path: str, stamp: str | None) -> str:
        known, digest = self.pages[self._page(path)].get(path, ("", ""))
        return digest if known == stamp else ""

    def put(self, path: str, stamp: str | None, digest: str) -> None:
        if stamp:
            self.pages[self._page(path)][path] = [stamp, digest]
            self.changed.add(self._page(path))

    def save(self) -> None:
        for name in self.changed:
            if self.cache:
                content = json.dumps(self.pages[name]).encode()
                storage.write_bytes(storage.join(self.cache, DIGESTS, name), content)
