"""Claiming an output folder, so that no finished result or file of the user's is lost."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from labelfleet.orchestrator.storage import files
from labelfleet.orchestrator.storage.lease import leased
from labelfleet.workers.errors import UserError

_HARMLESS = r"\..*|.*\.log"


@dataclass(frozen=True)
class FolderKind:
    """How to recognize what a workflow writes. Each pattern matches a path inside the folder."""

    description: str
    finished: tuple[str, ...]  # a finished folder has a file for each
    unfinished: str  # any such file marks work that can be resumed
    leftovers: str = _HARMLESS  # what an attempt may write before that


@contextmanager
def claim(out: files.Location, kind: FolderKind, overwrite: bool) -> Iterator[str]:
    """The absolute folder, which no other process may write to meanwhile."""
    folder = files.absolute(out)
    if files.is_file(folder):
        raise UserError(f"--out {out} is a file; name a folder.")
    with exclusive(folder):
        names = files.list_files(folder, recursive=True)

        def holds(pattern: str) -> bool:
            return any(re.fullmatch(pattern, name) for name in names)

        if all(map(holds, kind.finished)):
            if not overwrite:
                raise UserError(f"{out} holds {kind.description}; add --overwrite to replace it.")
        elif not holds(kind.unfinished):
            for name in names:
                if not re.fullmatch(f"{kind.leftovers}|{_HARMLESS}", name):
                    raise UserError(f"--out {out} holds other files ({name}); name a new folder.")
        yield folder


@contextmanager
def exclusive(folder: str) -> Iterator[None]:
    """Create `folder` and keep other processes out. The lock ends with its process."""
    files.check_lasting(folder)
    if files.is_uri(folder):
        with leased(folder):
            yield
        return
    existed = os.path.isdir(folder)
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create {folder}: {error.strerror}.") from error
    if not os.access(folder, os.W_OK):
        raise UserError(f"Cannot write to {folder}; choose another --out.")
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another run is writing to {folder}; choose another --out.") from None
        try:
            yield
        finally:
            if not existed:
                files.delete_if_empty(folder)
    finally:
        os.close(handle)
