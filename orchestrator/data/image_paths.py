"""From the ids of a label file to the places of its images."""

import os
import unicodedata
from collections.abc import Sequence

from pyarrow import fs

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data.columns.names import is_image_file
from labelfleet.workers.errors import UserError
from labelfleet.workers.vision.decoding import IMAGE_SUFFIXES

_PROBES = 50
_SUFFIXES = tuple(IMAGE_SUFFIXES)


class Listings:
    """Lists each folder once, which beats asking about every file, above all on object stores."""

    def __init__(self) -> None:
        self._files: dict[str, dict[str, fs.FileInfo]] = {}
        self._stems: dict[str, dict[str, list[str]]] = {}

    def files(self, folder: str) -> dict[str, fs.FileInfo]:
        if folder not in self._files:
            try:
                self._files[folder] = storage.list_files(folder or "/")
            except (OSError, ValueError):  # not a folder, or not even a possible name
                self._files[folder] = {}
        return self._files[folder]

    def info(self, path: str) -> fs.FileInfo | None:
        folder, _, name = path.rpartition("/")
        return self.files(folder).get(name)

    def complete(self, path: str) -> str:
        """`path` with the extension of the image that it names, if it lacks one."""
        folder, _, name = path.rpartition("/")
        files = self.files(folder)
        if not files or name in files:
            return path
        if folder not in self._stems:
            stems = self._stems[folder] = {}
            for file in filter(is_image_file, files):
                stems.setdefault(_composed(os.path.splitext(file)[0]), []).append(file)
                stems.setdefault(_composed(file), []).append(file)
        found = self._stems[folder].get(_composed(name), [name])
        if len(found) > 1:
            raise UserError(
                f"the id {name!r} fits both {found[0]} and {found[1]} in {folder}. "
                "Give ids their extension, or remove one of the files."
            )
        return f"{folder}/{found[0]}"


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def find_folder(
    ids: Sequence[str], source: str, given: str | None, remembered: str | None
) -> tuple[str, bool]:
    """The folder that `ids` are relative to, and whether any image was seen in it."""
    if given and not storage.is_folder(given):
        raise UserError(f"--images names {given}, which is not a folder.")
    beside = storage.parent(source)
    stem = os.path.basename(source).partition(".")[0]
    usual = [beside, storage.join(beside, stem), storage.join(beside, "images"), remembered]
    folders = [storage.absolute(given)] if given else list(filter(None, usual))
    probes, listings = ids[:: max(1, len(ids) // _PROBES)], Listings()
    for folder in folders:
        if any(listings.info(listings.complete(_joined(folder, name))) for name in probes):
            return folder, True
    return folders[0], False


def locate_images(ids: Sequence[str], folder: str) -> list[str]:
    listings = Listings()
    text, prefix = "\n" + "\n".join(ids), folder.rstrip("/") + "/"
    if any(mark in text for mark in ("\\", "\n/", "./", "//")):
        paths = [_joined(folder, name) for name in ids]
    else:
        paths = [prefix + name for name in ids]
    return [
        path if path.isascii() and path.endswith(_SUFFIXES) else listings.complete(path)
        for path in paths
    ]


def _joined(folder: str, name: str) -> str:
    name = name.replace("\\", "/")  # as Windows writes paths
    if name.startswith("/") or "://" in name:
        return name
    if "./" in name or "//" in name:
        return storage.absolute(f"{folder}/{os.path.normpath(name)}")
    return f"{folder.rstrip('/')}/{name}"


def images_in(folder: str) -> list[str]:
    """The images under `folder`, by their path inside it, sorted, without hidden ones."""
    return [
        name
        for name in storage.list_files(folder, recursive=True)
        if "/." not in f"/{name}" and (is_image_file(name) or is_dicom(storage.join(folder, name)))
    ]


def is_dicom(path: str) -> bool:
    """Scanners write files with no extension, or with a number in its place."""
    name = os.path.basename(path)
    if os.path.splitext(name)[1].strip(".0123456789") or name == "DICOMDIR":
        return False
    with storage.open_input(path) as file:
        return bool(file.read(132)[128:] == b"DICM")
