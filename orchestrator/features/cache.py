"""The cache folder: where it is, what it holds, and how large it may grow."""

import json
import logging
import os
import re
import tempfile
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

import platformdirs
from pyarrow import fs

from labelfleet.orchestrator import storage
from labelfleet.workers.errors import UserError

log = logging.getLogger(__name__)

FEATURES, DIGESTS, COMPILED, ABOUT = "features", "digests", "compiled", "about.json"
LIMIT_VARIABLE, USUAL_LIMIT_GB = "LABELFLEET_CACHE_GB", 20.0
_OWN_FILES = {
    FEATURES: r"[0-9a-f]{32}/(about\.json|[0-9a-f]{32}-\d+\.npz)",
    DIGESTS: r"[0-9a-f]{2}\.(json|npy)",
    COMPILED: r"[0-9a-f]{32}\.(xml|bin)",
}


class Cache(ExitStack):
    """On exit, a cache that was written to is brought back under its limit."""

    def __init__(self, folder: storage.Location | None = None) -> None:
        super().__init__()
        default = os.environ.get("LABELFLEET_CACHE") or platformdirs.user_cache_dir("labelfleet")
        storage.check_lasting(folder or default)
        self.folder, self.limit = storage.absolute(folder or default), _limit()
        self.used: set[str] = set()
        self._written = False
        self.callback(self._trim)

    @property
    def compiled(self) -> str | None:
        """Where each node may keep compiled backbones on its own disk."""
        return None if storage.is_uri(self.folder) else storage.join(self.folder, COMPILED)

    def writable(self, *names: str) -> str:
        """That subfolder or, if it cannot be written, a temporary one that lasts until the exit."""
        folder = storage.join(self.folder, *names)
        probe = storage.join(folder, ".probe")
        try:
            with storage.open_output(probe, atomic=False):
                pass
            storage.delete(probe)
        except OSError:
            return storage.join(self._temporary, *names)
        self._written = True
        return folder

    @cached_property
    def _temporary(self) -> str:
        log.warning("The cache %s cannot be written, so new features are not kept.", self.folder)
        return self.enter_context(tempfile.TemporaryDirectory(prefix="labelfleet"))

    def _files(self) -> dict[str, fs.FileInfo]:
        """By location, those that a cache writes, and no others."""
        return {
            storage.join(self.folder, part, name): file
            for part, own in _OWN_FILES.items()
            for name, file in storage.list_files(storage.join(self.folder, part), True).items()
            if re.fullmatch(rf"{own}(\.\w+\{storage.PARTIAL_SUFFIX})?", name)
        }

    def _trim(self) -> None:
        """Delete the files that were used longest ago, but none that this command used."""
        if storage.is_uri(self.folder):  # a bucket has its own rules for expiry
            return
        for location in self.used:
            with suppress(OSError):
                os.utime(location)
        with suppress(OSError):
            files = self._files() if self._written else {}
            excess = sum(file.size for file in files.values()) - self.limit
            for location in sorted(files, key=lambda one: files[one].mtime_ns):
                if excess > 0 and location not in self.used and not location.endswith(ABOUT):
                    storage.delete(location)
                    excess -= files[location].size

    def describe(self) -> list[dict[str, Any]]:
        """For each way of computing features: its settings, and its images and bytes."""
        files, entries = self._files(), []
        for about in (location for location in files if location.endswith(ABOUT)):
            folder = about.removesuffix(ABOUT)
            shards = [one for one in files if one.startswith(folder) and one.endswith(".npz")]
            images = sum(int(one.removesuffix(".npz").rpartition("-")[2]) for one in shards)
            sizes = {"images": images, "bytes": sum(files[one].size for one in shards)}
            entries.append(json.loads(storage.read_bytes(about)) | sizes)
        return entries

    def clear(self) -> int:
        """The bytes freed."""
        files = self._files()
        for location in files:
            storage.delete(location)
        return sum(file.size for file in files.values())


def _limit() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or str(USUAL_LIMIT_GB)
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise UserError(f"{LIMIT_VARIABLE} must be a number of gigabytes, such as 50, not {text}.")
    return float(text) * 1e9
