"""The images in a folder, and those that are copies of each other."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from pyarrow import fs

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data.columns.names import is_image_file

_PROBE_BYTES = 4096


class Listings:
    """Lists each folder once, which beats asking about every file, above all on object stores."""

    def __init__(self) -> None:
        self._files: dict[str, dict[str, fs.FileInfo]] = {}

    def files(self, folder: str) -> dict[str, fs.FileInfo]:
        if folder not in self._files:
            try:
                self._files[folder] = storage.list_files(folder or "/")
            except (OSError, ValueError):  # not a folder, or not even a possible name
                self._files[folder] = {}
        return self._files[folder]

    def size(self, path: str) -> int | None:
        """None for a file that does not exist."""
        folder, _, name = path.rpartition("/")
        info = self.files(folder).get(name)
        return None if info is None else int(info.size)


def images_in(folder: str, listed: Iterable[str] | None = None) -> list[str]:
    """The images under `folder`, by their path inside it, sorted, without hidden ones."""
    return [
        name
        for name in (storage.list_files(folder, recursive=True) if listed is None else listed)
        if not is_hidden(name) and (is_image_file(name) or is_dicom(storage.join(folder, name)))
    ]


def is_hidden(name: str) -> bool:
    return "/." in f"/{name}" or "__MACOSX/" in name


def is_dicom(path: str) -> bool:
    """Scanners write files with no extension, or with a number in its place."""
    name = os.path.basename(path)
    if os.path.splitext(name)[1].strip(".0123456789") or name == "DICOMDIR":
        return False
    with storage.open_input(path) as file:
        return bool(file.read(132)[128:] == b"DICM")


def identical_files(paths: Sequence[str], listings: Listings | None = None) -> list[list[int]]:
    """The places in `paths` of each set of files with the same bytes. Little is read."""
    known = listings or Listings()

    def digest(place: int, whole: bool) -> Hashable:
        try:
            with storage.open_input(paths[place]) as file:
                part = file.read() if whole else file.read_at(_PROBE_BYTES, file.size() // 2)
        except OSError:
            return paths[place]
        return hashlib.blake2b(part).digest()

    sizes = {place: size for place, path in enumerate(paths) if (size := known.size(path))}
    alike = _refined([sizes], sizes.__getitem__)
    alike = _refined(alike, lambda place: digest(place, whole=False))
    return sorted(_refined(alike, lambda place: digest(place, whole=True)))


def _refined(sets: Iterable[Iterable[int]], key: Callable[[int], Hashable]) -> list[list[int]]:
    """The parts of `sets` in which several places have the same key."""
    found = []
    for places in sets:
        parts = defaultdict(list)
        for place in places:
            parts[key(place)].append(place)
        found += [part for part in parts.values() if len(part) > 1]
    return found
