"""What the nodes of a cluster can do, asked of each."""

import hashlib
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.engines.ray_tasks import RayTasks
from labelfleet.workers.errors import UserError

PROBED_FILES, PROBED_BYTES = 4, 1024


def worker_nodes() -> list[str]:
    """The ids of the live nodes that can run tasks."""
    return [n["NodeID"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]


def ask_nodes(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """The answer of each node. Nodes that join later are taken to be like these."""
    asked = [
        _ask.options(
            num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)
        ).remote(function, *arguments)
        for node in worker_nodes()
    ]
    answers = []
    for reference in asked:
        with suppress(ray.exceptions.RayError):  # the node has gone since
            answers.append(ray.get(reference))
    if answers:
        return answers
    # An ordinary task makes an autoscaler add a node, and says what it waits for.
    tasks = RayTasks(_answer, 1, 0, keep=False)
    return [answer for _, answer in tasks.run([(function, *arguments)], ordered=False)]


def _answer(function: Callable[..., Any], *arguments: Any, device: str = "cpu") -> Any:
    return function(*arguments)


_ask = ray.remote(_answer)


def nodes_read(files: Sequence[str]) -> bool:
    probed = list(files[:: max(1, -(-len(files) // PROBED_FILES))])
    own = _describe(probed)
    return any(own) and all(theirs == own for theirs in ask_nodes(_describe, probed))


def _describe(files: Sequence[str]) -> list[tuple[int, bytes] | None]:
    """The size of each file, and a hash of its middle."""
    found: list[tuple[int, bytes] | None] = []
    for location in files:
        try:
            with storage.open_input(location) as file:
                size = file.size()
                found.append((size, hashlib.sha256(file.read_at(PROBED_BYTES, size // 2)).digest()))
        except (OSError, ValueError):
            found.append(None)
    return found


def nodes_write(folder: str) -> bool:
    marker = storage.join(folder, f".probe-{secrets.token_hex(8)}")
    storage.write_bytes(marker, b"")
    try:
        return all(ask_nodes(_writes_beside, marker))
    finally:
        storage.delete(marker)


def _writes_beside(marker: str) -> bool:
    own = f"{marker}-{secrets.token_hex(8)}"
    with suppress(OSError, UserError):
        if storage.is_file(marker):
            storage.write_bytes(own, b"")
            storage.delete(own)
            return True
    return False
