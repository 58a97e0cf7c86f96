"""One `map` on Ray: it keeps the cluster fed, and runs again what was lost."""

import copy
import itertools
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import ray
from ray import exceptions
from threadpoolctl import threadpool_limits

from labelfleet.orchestrator.engines.capacity import Amount, Capacity, promised_worker
from labelfleet.workers.errors import UserError
from labelfleet.workers.runtime import LESS_MEMORY, OutOfMemory, has_cuda, run_task

log = logging.getLogger(__name__)

# With this set on a node, a declared GPU only counts for scheduling, and tasks use the CPU.
SIMULATED_GPUS = "LABELFLEET_SIMULATED_GPUS"
SECONDS_BETWEEN_LOOKS = 1.0
SECONDS_BEFORE_NOTICE = 60.0
# A lost node is seldom the task's fault. A process that keeps dying usually is.
MOST_CRASHES, MOST_LOST_NODES = 3, 20
_NODE_LOST = (exceptions.NodeDiedError, exceptions.ObjectLostError, exceptions.LocalRayletDiedError)


def assigned_device() -> str:
    """The device of this task or actor. One that was given no GPU still sees them all."""
    if not ray.get_gpu_ids() or os.environ.get(SIMULATED_GPUS):
        return "cpu"
    if not has_cuda():
        raise UserError(
            f"Node {ray.util.get_node_ip_address()} offers a GPU, but torch finds none there. "
            "The node needs an NVIDIA driver, a CUDA build of torch and, under Docker, the NVIDIA "
            "Container Toolkit. To use CPUs, add --gpus-per-task 0."
        )
    return "cuda"


def _task(function: Callable[..., Any], threads: int, *arguments: Any) -> tuple[None, Any]:
    """The first result tells that the second is ready, without fetching it."""
    with threadpool_limits(threads):
        return None, run_task(function, threads, assigned_device(), *arguments)


# A process keeps the GPU that it first used, so it may serve again only where nodes have one GPU.
_reusing_process = ray.remote(max_calls=0, num_returns=2)(_task)
_in_new_process = ray.remote(max_calls=1, num_returns=2)(_task)


def current_capacity() -> Capacity:
    live = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    amounts = (Amount(node.get("CPU", 0), node.get("GPU", 0)) for node in live)
    return Capacity(tuple(amounts), promised_worker())


@dataclass
class _Call:
    index: int
    arguments: tuple[Any, ...]
    need: Amount  # of its latest attempt
    result: Any = None  # the handle
    crashes: int = 0
    lost_nodes: int = 0


class RayTasks:
    def __init__(self, function: Callable[..., Any], count: int, gpus: float, keep: bool) -> None:
        self.keep = keep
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
        # Ray rebuilds only the results of tasks that it may retry. Others are retried here, where
        # a task that runs out of memory can be given more.
        retries = MOST_LOST_NODES if self.keep else 0
        task = remote.options(
            name=self.name, num_cpus=need.cpus, num_gpus=need.gpus, max_retries=retries
        )
        done, call.result = task.remote(self.function, self.threads, *call.arguments)
        self.running[done] = call

    def _collect(self) -> list[tuple[int, Any]]:
        """The result of a task, if one ends well within a moment."""
        ready, _ = ray.wait(list(self.running), timeout=SECONDS_BETWEEN_LOOKS)
        if not ready:
            return []
        call = self.running.pop(ready[0])
        try:
            ray.get(ready[0])
            # A view of the object store would hold its room there for as long as it is kept.
            return [(call.index, call.result if self.keep else copy.deepcopy(ray.get(call.result)))]
        except exceptions.RayError as error:
            self._recover(call, error)
            self._submit(call)
            return []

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
            call.crashes += 1 + MOST_LOST_NODES * self.keep
            if call.crashes > MOST_CRASHES:
                raise UserError(
                    f"The process of a task ({self.name}) died {call.crashes} times, most likely "
                    f"for lack of memory. {LESS_MEMORY}"
                ) from error
            self._log_once("A worker died; its task runs again.")
        elif isinstance(cause, exceptions.ObjectStoreFullError | exceptions.OutOfDiskError):
            raise store_is_full() from error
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


def store_is_full() -> UserError:
    return UserError(
        "Ray's object store is full, and so is the disk that it spills to. "
        "Free some space in Ray's temporary folder, or use nodes with larger disks."
    )
