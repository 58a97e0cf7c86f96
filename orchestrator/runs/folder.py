"""Claiming a run folder for writing, so that no finished run or stranger's file is lost."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator import storage
from orchestrator.runs.lease import leased
from orchestrator.runs.model_files import MODELS, UNFINISHED, ModelFiles
from workers.errors import UserError

MANIFEST = "manifest.json"


@contextmanager
def claim(out: storage.Location, overwrite: bool) -> Iterator[ModelFiles]:
    folder = storage.absolute(out)
    if storage.is_file(folder):
        raise UserError(f"--out {out} is a file; name a folder.")
    with exclusive(folder):
        if _is_run(folder):
            if not overwrite:
                raise UserError(f"{out} holds a finished run; add --overwrite to replace it.")
        elif not storage.is_folder(storage.join(folder, UNFINISHED)):
            files = storage.list_files(folder, recursive=True)
            if others := [name for name in files if not _is_ours_or_harmless(name)]:
                raise UserError(f"--out {out} holds other files ({others[0]}); name a new folder.")
        yield ModelFiles(folder)


def _is_run(folder: str) -> bool:
    return storage.is_file(storage.join(folder, MANIFEST)) and storage.is_folder(
        storage.join(folder, MODELS)
    )


def _is_ours_or_harmless(name: str) -> bool:
    is_model = name.startswith(f"{MODELS}/") and ".safetensors" in name
    return is_model or name.startswith(".") or name.endswith(".log")


@contextmanager
def exclusive(folder: str) -> Iterator[None]:
    """Create `folder` and keep other processes out. The lock ends with its process."""
    storage.check_lasting(folder)
    if storage.is_uri(folder):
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
                storage.delete_if_empty(folder)
    finally:
        os.close(handle)
