"""Storing a shared preparation that lies on the nodes, so that an interrupted run can resume.

A task writes and reads the file. Where nodes cannot reach it, the driver relays it in pieces.
"""

import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.storage import archives
from labelfleet.workers.units import Learner, Model, Shared

log = logging.getLogger(__name__)

PIECE_BYTES = 2**25


@dataclass(frozen=True)
class Prepared:
    """What the driver knows of a `Shared`."""

    handle: Any
    model: Model
    has_scratch: bool
    # Pieces that the driver sent. They cannot be made again, so they are held for a lost node.
    sources: tuple[Any, ...] = ()


def describe(engine: Engine, handle: Any, sources: tuple[Any, ...] = ()) -> Prepared | None:
    found = _run(engine, shared_model, handle)
    return found and Prepared(handle, found[0], found[1], sources)


def save(engine: Engine, location: str, prepared: Prepared) -> None:
    if not prepared.has_scratch:
        archives.save(location, Shared(prepared.model))
    elif engine.can_write(_run_folder(location)):
        _run(engine, write_preparation, location, prepared.handle)
    else:
        [content] = engine.keep(pack_preparation, [(prepared.handle,)], 1, False)
        starts = range(0, _run(engine, count_bytes, content), PIECE_BYTES)
        calls = ((content, start, start + PIECE_BYTES) for start in starts)
        with storage.open_output(location, atomic=False) as file:
            for piece in engine.map_in_order(cut_piece, calls, len(starts), False):
                file.write(piece)


def load(engine: Engine, location: str, learner: Learner) -> Prepared | None:
    """The tasks get `learner` so that they import the classes that the file names."""
    if not storage.is_file(location):
        return None
    pieces: tuple[Any, ...] = ()
    if engine.can_write(_run_folder(location)):
        [handle] = engine.keep(read_preparation, [(learner, location)], 1, False)
    else:
        with storage.open_input(location) as file:
            pieces = tuple(map(engine.share, iter(lambda: file.read(PIECE_BYTES), b"")))
        [handle] = engine.keep(unpack_preparation, [(learner, *pieces)], 1, False)
    prepared = describe(engine, handle, pieces)
    if prepared is None:
        log.info("The stored preparation is damaged or from an earlier release; it is made again.")
    return prepared


def _run_folder(location: str) -> str:
    return storage.parent(storage.parent(location))


def _run(engine: Engine, function: Any, *arguments: Any) -> Any:
    [result] = engine.map_in_order(function, [arguments], 1, False)
    return result


def shared_model(shared: Shared | None, *, device: str) -> tuple[Model, bool] | None:
    return None if shared is None else (shared.model, bool(shared.scratch))


def write_preparation(location: str, shared: Shared, *, device: str) -> None:
    archives.save(location, shared)


def read_preparation(learner: Learner, location: str, *, device: str) -> Shared | None:
    try:
        found = archives.load(location)
    except archives.DAMAGE:
        return None
    return found if isinstance(found, Shared) else None


def pack_preparation(shared: Shared, *, device: str) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        archives.save(f"{folder}/shared.npz", shared)
        return np.fromfile(f"{folder}/shared.npz", np.uint8)


def unpack_preparation(learner: Learner, *pieces: bytes, device: str) -> Shared | None:
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "shared.npz").open("wb") as file:
            file.writelines(pieces)
        return read_preparation(learner, file.name, device=device)


def count_bytes(content: np.ndarray, *, device: str) -> int:
    return len(content)


def cut_piece(content: np.ndarray, start: int, stop: int, *, device: str) -> bytes:
    return content[start:stop].tobytes()
