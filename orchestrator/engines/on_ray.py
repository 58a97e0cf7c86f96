"""Tasks on Ray, with what they share in the object store."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import ray
from threadpoolctl import threadpool_limits

from orchestrator.engines.base import Engine, threads_for
from workers.errors import UserError
from workers.features import Features
from workers.runtime import has_cuda, run_task

log = logging.getLogger(__name__)

GPU_SHARE = 0.25
SECONDS_BEFORE_NOTICE = 60


def _task(function: Callable[..., Any], threads: int, *arguments: Any) -> Any:
    # A task that was given no GPU still sees them all.
    device = "cuda" if ray.get_gpu_ids() and has_cuda() else "cpu"
    with threadpool_limits(threads):
        return run_task(function, threads, device, *arguments)


# A process keeps the GPU that it first used, so it may serve again only where nodes have one GPU.
_reusing_process = ray.remote(max_calls=0)(_task)
_in_new_process = ray.remote(max_calls=1)(_task)


class RayEngine(Engine):
    """Uses the Ray that this process is connected to."""

    name = "ray"

    def __init__(self, gpus_per_task: float | None = None) -> None:
        has_gpus = _most_on_a_node("GPU") > 0
        if gpus_per_task and not has_gpus:
            raise UserError("--gpus-per-task asks for a GPU, and no node of the cluster has one.")
        self.gpus_per_task = GPU_SHARE * has_gpus if gpus_per_task is None else gpus_per_task

    @cached_property
    def device(self) -> str:
        return "cuda" if self.gpus_per_task else "cpu"

    def share(self, value: Any) -> Any:
        return ray.put(value)

    def share_features(self, features: Features) -> Features:
        if features.fetch is ray.get:
            return features
        # The references are nested, so a task fetches only the shards that it is reading.
        shards = [ray.put(features.shard(index)) for index in range(len(features.sizes))]
        return replace(features, shards=shards, fetch=ray.get)

    def map(
        self, function: Callable[..., Any], calls: Iterable[tuple[Any, ...]], count: int, gpu: bool
    ) -> Iterator[tuple[int, Any]]:
        cores = int(ray.cluster_resources().get("CPU", 0))
        gpus = self.gpus_per_task if gpu else 0
        threads = min(threads_for(count, cores), max(1, int(_most_on_a_node("CPU", gpus))))
        remote = _in_new_process if gpus and _most_on_a_node("GPU") > 1 else _reusing_process
        task = remote.options(name=function.__name__, num_cpus=threads, num_gpus=gpus)
        waiting = enumerate(calls)
        running: dict[ray.ObjectRef[Any], int] = {}
        try:
            while True:
                ahead = 2 * max(2, int(ray.cluster_resources().get("CPU", 0)))
                for index, call in itertools.islice(waiting, max(0, ahead - len(running))):
                    running[task.remote(function, threads, *call)] = index
                if not running:
                    return
                ready, _ = ray.wait(list(running), timeout=SECONDS_BEFORE_NOTICE)
                if not ready and not cores:
                    log.info("Waiting for a node with %d CPU and %g GPU.", threads, gpus)
                for reference in ready:
                    yield running.pop(reference), _result(reference)
        finally:
            for reference in running if ray.is_initialized() else ():
                ray.cancel(reference, force=True)


def _most_on_a_node(resource: str, gpus: float = 0) -> float:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return max((node.get(resource, 0) for node in nodes if node.get("GPU", 0) >= gpus), default=0)


def _result(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, UserError):
            raise error.cause from None  # without Ray's traceback in its message
        raise
