"""From the ids of a label file to the places of its images."""

import hashlib
import os
import shlex
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import fs

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.data.choice import Candidate, Evidence, choose
from labelfleet.orchestrator.data.columns.names import IMAGE_FILE, is_image_file
from labelfleet.orchestrator.data.image_files import Listings
from labelfleet.orchestrator.data.sheet import Sheet
from labelfleet.orchestrator.data.texts import Texts
from labelfleet.workers.errors import UserError
from labelfleet.workers.targets import Targets

_PROBES = 50
_REMEMBERED_IDS = 256
_FIRST_IDS = 32  # in sorted order: where two files number their images, both have the first


@dataclass
class ImageFinder:
    source: str
    sheet: Sheet
    given: str | None  # --images
    layout: dict[str, Any]  # of the training file; empty for that file itself
    listings: Listings = field(default_factory=Listings)
    _stems: dict[str, dict[str, list[str]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.given and not storage.is_folder(self.given):
            raise UserError(f"--images names {self.given}, which is not a folder.")

    def exist(self, column: str) -> bool:
        """Whether the column's first values name images."""
        ids, folders = self.sheet.sample(column)[:20].to_pylist(), self._usual_folders()
        found = (self._found(ids, f) for f in filter(None, [*folders, self.layout.get("images")]))
        return any(is_image_file(path) for paths in found for path in paths.values())

    def folder(self, files: pa.Array, targets: Targets | None) -> str:
        """The folder that `files` are relative to."""
        usual, trained = self._usual_folders(), self.layout.get("images")
        probes = list(dict.fromkeys(Texts(files)[:: max(1, len(files) // _PROBES)]))
        if self.given or all(map(_is_absolute, probes)):
            return usual[0]
        folder = self._choose(probes, usual)
        if folder is None and trained and self._found(probes, trained):
            folder = trained
        if (
            folder
            and folder == trained
            and storage.absolute(self.source) != self.layout.get("source")
        ):
            self._refuse_training_images(files, targets, probes, folder)
        return folder or usual[0]

    def paths(self, files: pa.Array, folder: str) -> Texts:
        """Ids that lack an extension get that of their image."""
        marks = cells.occurring(files, "\\/")
        is_plain = not (marks and cells.matches(files, r"^/|\\|\./|//").any())
        if is_plain and (_are_complete(files) or not (marks or self.listings.files(folder))):
            return Texts(files, folder.rstrip("/") + "/")
        distinct, places = cells.encode(files)
        paths = (self._complete(_joined(folder, name)) for name in cells.each(distinct))
        return Texts(cells.strings(paths)).take(places)

    def _usual_folders(self) -> list[str]:
        if self.given:
            return [storage.absolute(self.given)]
        stem = os.path.basename(self.source).partition(".")[0]
        inside = ["", stem, "images", f"images/{stem}", f"{stem}_images", *self.sheet.folders]
        return list(dict.fromkeys(_joined(self.sheet.base, f"./{name}") for name in inside))

    def _found(self, ids: Sequence[str], folder: str) -> dict[str, str]:
        paths = {name: self._complete(_joined(folder, name)) for name in ids}
        return {name: path for name, path in paths.items() if self.listings.size(path) is not None}

    def _choose(self, probes: list[str], folders: list[str]) -> str | None:
        found = {folder: paths for folder in folders if (paths := self._found(probes, folder))}
        most, candidates = max(map(len, found.values()), default=0), list[Candidate[str]]()
        for folder, paths in found.items():
            if not any(_are_copies(paths, found[other.value]) for other in candidates):
                evidence = Evidence.FAIR if 2 * len(paths) > most else Evidence.WEAK
                reason = f"it has {len(paths)} of the {len(probes)} that were tried"
                candidates.append(
                    Candidate(folder, evidence, f"--images {shlex.quote(folder)}", reason)
                )
        return choose("the ids fit different images in more than one folder.", candidates)

    def _refuse_training_images(
        self, files: pa.Array, targets: Targets | None, probes: list[str], folder: str
    ) -> None:
        """Another file's `0.jpg` is the training file's `0.jpg` only if the labels say so."""
        trained = self.layout.get("trained_ids", {})
        keys = enumerate(map(_key, cells.each(files)) if trained else ())
        shared = {key: row for row, key in keys if key in trained}
        if 4 * len(shared) < min(len(files), _FIRST_IDS):
            return
        if targets is not None:
            same = [trained[key] == _label_key(targets, row) for key, row in shared.items()]
            if np.mean(same) >= 0.8:
                return
        elif folder == self.sheet.base:
            self._choose(probes, [folder, *_subfolders(folder)])
            return
        raise UserError(
            f"ids such as {files[min(shared.values())].as_py()!r} lead to the images in {folder} "
            "that the run was trained on. Give this file's own with --images DIR, or pass "
            f"--images {shlex.quote(folder)} if those are meant."
        )

    def _complete(self, path: str) -> str:
        folder, _, name = path.rpartition("/")
        files = self.listings.files(folder)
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


def trained_ids(files: pa.Array, targets: Targets) -> dict[str, str]:
    """Short hashes of some ids and of their labels, by which a run knows its own images."""
    spaced = np.arange(0, len(files), len(files) // _REMEMBERED_IDS + 1)
    first = cells.to_numpy(pc.bottom_k_unstable(files, _FIRST_IDS)).astype(np.int64)
    rows = np.union1d(spaced, first).tolist()
    return {_key(files[row].as_py()): _label_key(targets, row) for row in rows}


def _key(name: str) -> str:
    name = name.replace("\\", "/").removeprefix("./")
    stem = name.rpartition(".")[0] if is_image_file(name) else name
    return hashlib.blake2b(stem.encode(), digest_size=5).hexdigest()


def _label_key(targets: Targets, row: int) -> str:
    schema, matrix = targets.schema, targets.positives
    outputs = matrix.indices[matrix.indptr[row] : matrix.indptr[row + 1]]
    own = [
        schema.classes[target][output - schema.offsets[target]]
        if schema.classes
        else schema.names[target]
        for output, target in zip(outputs, schema.owners[outputs], strict=True)
    ]
    return hashlib.blake2b(repr(sorted(own)).encode(), digest_size=1).hexdigest()[0]


def _are_complete(files: pa.Array) -> bool:
    """Whether all have a suffix, and no accents that a file system could spell differently."""
    first = str(files[0].as_py())
    if not pc.all(pc.string_is_ascii(files)).as_py():
        return False
    if is_image_file(first) and pc.all(pc.ends_with(files, first[first.rindex(".") :])).as_py():
        return True
    return bool(cells.matches(files, IMAGE_FILE).all())


def _are_copies(one: dict[str, str], other: dict[str, str]) -> bool:
    """Whether `other` has the images of `one`, as a link or a copy of a folder does."""
    if not set(one) <= set(other):
        return False
    pairs = [(path, other[name]) for name, path in one.items() if path != other[name]]
    return all(storage.read_bytes(a) == storage.read_bytes(b) for a, b in pairs[:3])


def _subfolders(folder: str) -> Iterator[str]:
    system, path = storage.locate(folder)
    entries = system.get_file_info(fs.FileSelector(path, allow_not_found=True))
    return (storage.join(folder, entry.base_name) for entry in entries if not entry.is_file)


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _is_absolute(name: str) -> bool:
    return name.startswith("/") or "://" in name


def _joined(folder: str, name: str) -> str:
    name = name.replace("\\", "/")  # as Windows writes paths
    if _is_absolute(name):
        return name
    if "./" in name or "//" in name:
        scheme, mark, path = f"{folder}/{name}".rpartition("://")
        return scheme + mark + os.path.normpath(path)
    return f"{folder.rstrip('/')}/{name}"
