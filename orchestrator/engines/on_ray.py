"""Tasks on Ray, with what they share in the object store."""

import copy
import itertools
import logging
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray import exceptions
from threadpoolctl import threadpool_limits

from labelfleet.orchestrator.engines.base import Engine, in_order
from labelfleet.orchestrator.engines.capacity import Amount, Capacity, promised_worker
from labelfleet.workers.errors import UserError
from labelfleet.workers.features import Features
from labelfleet.workers.runtime import LESS_MEMORY, OutOfMemory, has_cuda, run_task

log = logging.getLogger(__name__)

GPU_SHARE = 0.25
SECONDS_BETWEEN_LOOKS = 1.0
SECONDS_BEFORE_NOTICE = 60.0
# A lost node is seldom the task's fault. A process that keeps dying usually is.
MOST_CRASHES, MOST_LOST_NODES = 3, 20
_NODE_LOST = (exceptions.NodeDiedError, exceptions.ObjectLostError, exceptions.LocalRayletDiedError)


def _task(function: Callable[..., Any], threads: int, *arguments: Any) -> tuple[str, Any]:
    # A task that was given no GPU still sees them all.
    device = "cuda" if ray.get_gpu_ids() and has_cuda() else "cpu"
    with threadpool_limits(threads):
        return device, run_task(function, threads, device, *arguments)


# A process keeps the GPU that it first used, so it may serve again only where nodes have one GPU.
# Ray's own retries are off, because they never end for a task that runs out of memory.
_reusing_process = ray.remote(max_calls=0, max_retries=0)(_task)
_in_new_process = ray.remote(max_calls=1, max_retries=0)(_task)


def current_capacity() -> Capacity:
    live = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    amounts = (Amount(node.get("CPU", 0), node.get("GPU", 0)) for node in live)
    return Capacity(tuple(amounts), promised_worker())


class RayEngine(Engine):
    """Uses the Ray that this process is connected to."""

    name = "ray"

    def __init__(self, gpus_per_task: float | None = None) -> None:
        capacity = current_capacity()
        share = GPU_SHARE if capacity.most_gpus else 0
        self.gpus_per_task = share if gpus_per_task is None else gpus_per_task
        capacity.check(self.gpus_per_task)
        self._handles: dict[int, Any] = {}

    @property
    def device(self) -> str:
        return "cuda" if self.gpus_per_task else "cpu"

    def share(self, value: Any) -> Any:
        try:
            return ray.put(value)
        except (exceptions.ObjectStoreFullError, exceptions.OutOfDiskError) as error:
            raise _store_is_full() from error

    def share_once(self, owner: object, value: Any) -> Any:
        if id(owner) not in self._handles:
            self._handles[id(owner)] = self.share(value)
            weakref.finalize(owner, self._handles.pop, id(owner))
        return self._handles[id(owner)]

    def share_features(self, features: Features) -> Features:
        if features.fetch is ray.get:
            return features
        # The references are nested, so a task fetches only the shards that it is reading.
        shards = [self.share(features.shard(index)) for index in range(len(features.sizes))]
        return replace(features, shards=shards, fetch=ray.get)

    def map(
        self, function: Callable[..., Any], calls: Iterable[tuple[Any, ...]], count: int, gpu: bool
    ) -> Iterator[tuple[int, Any]]:
        return _Tasks(function, count, self.gpus_per_task * gpu).run(calls, ordered=False)

    def map_in_order(
        self, function: Callable[..., Any], calls: Iterable[tuple[Any, ...]], count: int, gpu: bool
    ) -> Iterator[Any]:
        return in_order(_Tasks(function, count, self.gpus_per_task * gpu).run(calls, ordered=True))


@dataclass
class _Call:
    index: int
    arguments: tuple[Any, ...]
    need: Amount  # of its latest attempt
    crashes: int = 0
    lost_nodes: int = 0


class _Tasks:
    """One `map`: it keeps the cluster fed, and runs again what was lost."""

    def __init__(self, function: Callable[..., Any], count: int, gpus: float) -> None:
        self.function, self.name, self.count = function, function.__name__, count
        self.capacity, self.refreshed = current_capacity(), time.monotonic()
        self.need = self.capacity.need(count, gpus)
        self.threads = int(self.need.cpus)
        self.running: dict[Any, _Call] = {}
        self.logged: set[str] = set()
        self.quiet_since, self.patience = self.refreshed, SECONDS_BEFORE_NOTICE

    def run(self, calls: Iterable[tuple[Any, ...]], ordered: bool) -> Iterator[tuple[int, Any]]:
        waiting, sent = enumerate(calls), 0
        try:
            while True:
                # Results that wait for an earlier one take memory, so they count as running.
                oldest = min((call.index for call in self.running.values()), default=sent)
                ahead = sent - oldest if ordered else len(self.running)
                # Tasks beyond the slots are what makes an autoscaler add nodes.
                room = 2 * max(2, self.capacity.slots(self.need)) - ahead
                for index, arguments in itertools.islice(waiting, max(0, room)):
                    self._submit(_Call(index, arguments, self.need))
                    sent += 1
                if not self.running:
                    return
                for numbered in self._collect():
                    yield numbered
                    self.quiet_since, self.patience = time.monotonic(), SECONDS_BEFORE_NOTICE
                if time.monotonic() - self.refreshed >= SECONDS_BETWEEN_LOOKS:
                    self._refresh()
        finally:
            for reference in self.running if ray.is_initialized() else ():
                ray.cancel(reference, force=True)

    def _submit(self, call: _Call) -> None:
        need = call.need = self.need
        remote = _in_new_process if need.gpus and self.capacity.most_gpus > 1 else _reusing_process
        task = remote.options(name=self.name, num_cpus=need.cpus, num_gpus=need.gpus)
        self.running[task.remote(self.function, self.threads, *call.arguments)] = call

    def _collect(self) -> list[tuple[int, Any]]:
        """The result of a task, if one ends well within a moment."""
        ready, _ = ray.wait(list(self.running), timeout=SECONDS_BETWEEN_LOOKS)
        if not ready:
            return []
        call = self.running.pop(ready[0])
        try:
            # A view of the object store would hold its room there for as long as it is kept.
            device, result = copy.deepcopy(ray.get(ready[0]))
        except exceptions.RayError as error:
            self._recover(call, error)
            self._submit(call)
            return []
        if call.need.gpus and device == "cpu":
            self._log_once("A task got a GPU that torch cannot use, and ran on the CPU.")
        return [(call.index, result)]

    def _recover(self, call: _Call, error: Exception) -> None:
        """Get ready for another attempt, or raise."""
        cause = error.cause if isinstance(error, exceptions.RayTaskError) else error
        if isinstance(cause, OutOfMemory | exceptions.OutOfMemoryError):
            if call.need == self.need:  # or another task has raised it since
                self.need = self._larger_need()
                log.warning("A task ran out of memory; each now reserves %s.", self.need)
        elif isinstance(cause, _NODE_LOST):
            call.lost_nodes += 1
            if call.lost_nodes > MOST_LOST_NODES:
                raise UserError(
                    f"A task ({self.name}) lost its node {call.lost_nodes} times. Use steadier "
                    "nodes; the same command resumes the run."
                ) from error
            self._log_once("A node was lost; its tasks run again.")
        elif isinstance(cause, exceptions.WorkerCrashedError):
            call.crashes += 1
            if call.crashes > MOST_CRASHES:
                raise UserError(
                    f"The process of a task ({self.name}) died {call.crashes} times, most likely "
                    f"for lack of memory. {LESS_MEMORY}"
                ) from error
            self._log_once("A worker died; its task runs again.")
        elif isinstance(cause, exceptions.ObjectStoreFullError | exceptions.OutOfDiskError):
            raise _store_is_full() from error
        elif isinstance(cause, UserError):
            raise cause from None  # without Ray's traceback in its message
        else:
            raise error

    def _larger_need(self) -> Amount:
        if need := self.capacity.doubled(self.need):
            return need
        raise OutOfMemory(
            f"A task ({self.name}) ran out of memory with a node to itself. {LESS_MEMORY}"
        ) from None

    def _refresh(self) -> None:
        """Follow the nodes that come and go, and explain a long wait."""
        self.capacity, self.refreshed = current_capacity(), time.monotonic()
        smaller = self.capacity.need(self.count, self.need.gpus)
        if not self.capacity.slots(self.need) and self.capacity.slots(smaller):
            self.need, self.threads = smaller, int(smaller.cpus)  # the large nodes are gone
            for reference in [r for r, c in self.running.items() if c.need.cpus > smaller.cpus]:
                ray.cancel(reference, force=True)
                self._submit(self.running.pop(reference))
        if not self.capacity.is_up(self.need):
            self._log_once(f"Waiting for a node with {self.need}; none is up.", logging.INFO)
        if (waited := self.refreshed - self.quiet_since) >= self.patience:
            self.patience *= 2
            log.info("After %.0f s, still waiting for %s.", waited, self._awaited())

    def _awaited(self) -> str:
        if not self.capacity.is_up(self.need):
            return f"a node with {self.need}; `ray status` shows whether one is starting"
        free = ray.available_resources()
        return (
            f"{len(self.running)} {self.name} task(s), running or queued for {self.need} each; "
            f"the cluster has {Amount(free.get('CPU', 0), free.get('GPU', 0))} free"
        )

    def _log_once(self, text: str, level: int = logging.WARNING) -> None:
        if text not in self.logged:
            self.logged.add(text)
            log.log(level, "%s", text)


def _store_is_full() -> UserError:
    return UserError(
        "Ray's object store is full, and so is the disk that it spills to. "
        "Free some space in Ray's temporary folder, or use nodes with larger disks."
    )
