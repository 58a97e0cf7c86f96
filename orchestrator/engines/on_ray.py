"""Tasks on Ray, with what they share in the object store."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import ray
from ray import exceptions

from labelfleet.orchestrator.engines import ray_probes
from labelfleet.orchestrator.engines.base import Calls, Engine, Task, in_order
from labelfleet.orchestrator.engines.capacity import Amount
from labelfleet.orchestrator.engines.experiment import Experiment
from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.engines.ray_tasks import RayTasks, current_capacity, store_is_full
from labelfleet.workers.features import Features
from labelfleet.workers.runtime import CpuFormats, cpu_formats

GPU_SHARE = 0.25


class RayEngine(Engine):
    """Uses the Ray that this process is connected to. An `embedded` one is this process's own."""

    name = "ray"

    def __init__(self, gpus_per_task: float | None = None, embedded: bool = False) -> None:
        capacity = current_capacity()
        share = GPU_SHARE if capacity.most_gpus else 0
        self.gpus_per_task = share if gpus_per_task is None else gpus_per_task
        self.gpus_per_actor = float(bool(share)) if gpus_per_task is None else gpus_per_task
        capacity.check(self.gpus_per_task)
        self.embedded = embedded
        self._handles: dict[int, Any] = {}

    @property
    def device(self) -> str:
        return "cuda" if self.gpus_per_task else "cpu"

    def slots(self, gpu: bool) -> int:
        return max(1, current_capacity().slots(Amount(1, self.gpus_per_task * gpu)))

    def machines(self, gpu: bool) -> int:
        need = Amount(1, self.gpus_per_task * gpu)
        nodes = [node for node in current_capacity().nodes if node.holds(need)]
        return max(1, int(sum(node.gpus for node in nodes)) if need.gpus else len(nodes))

    @cached_property
    def cpu_formats(self) -> CpuFormats:
        answers = [cpu_formats()] if self.embedded else ray_probes.ask_nodes(cpu_formats)
        return CpuFormats(*map(all, zip(*answers, strict=True)))

    def can_read(self, files: Sequence[str]) -> bool:
        return self.embedded or ray_probes.nodes_read(files)

    def can_write(self, folder: str) -> bool:
        return self.embedded or ray_probes.nodes_write(folder)

    @property
    def fetch(self) -> Callable[[Any], Any]:
        return ray.get

    def share(self, value: Any) -> Any:
        try:
            return ray.put(value)
        except (exceptions.ObjectStoreFullError, exceptions.OutOfDiskError) as error:
            raise store_is_full() from error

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

    def _tasks(self, function: Task, count: int, gpu: bool, keep: bool = False) -> RayTasks:
        return RayTasks(function, count, self.gpus_per_task * gpu, keep)

    def map(self, function: Task, calls: Calls, count: int, gpu: bool) -> Iterator[tuple[int, Any]]:
        return self._tasks(function, count, gpu).run(calls, ordered=False)

    def map_in_order(self, function: Task, calls: Calls, count: int, gpu: bool) -> Iterator[Any]:
        return in_order(self._tasks(function, count, gpu).run(calls, ordered=True))

    def keep(self, function: Task, calls: Calls, count: int, gpu: bool) -> Iterator[Any]:
        return in_order(self._tasks(function, count, gpu, keep=True).run(calls, ordered=False))

    def map_files(
        self, files: Sequence[str], function: Task, calls: Calls, count: int, keep: bool = False
    ) -> Iterator[Any]:
        if self.can_read(files):
            return super().map_files(files, function, calls, count, keep)
        results = LocalEngine(0).map_in_order(function, calls, count, False)
        return map(self.share, results) if keep else results

    def stream(
        self, load: Task, model: Task, weights: Any, items: Sequence[Any], gpu: bool
    ) -> Iterator[Any]:
        gpus = self.gpus_per_actor * gpu
        # Ray Data takes seconds to start, which one round of tasks or one CPU machine never repays.
        if len(items) <= self.slots(gpu) or (self.embedded and not gpus):
            return super().stream(load, model, weights, items, gpu)
        from labelfleet.orchestrator.engines.ray_data import stream

        return stream(load, model, weights, items, gpus)

    def run_trials(self, experiment: Experiment) -> None:
        from labelfleet.orchestrator.engines.tune import run_trials

        run_trials(experiment, self.gpus_per_task)

    def training_workers(self, wanted: int | None) -> int:
        from labelfleet.orchestrator.engines.train import plan_workers

        return plan_workers(current_capacity(), wanted, self.device != "cpu")[0]

    def train(self, loop: Task, workers: int, state: Any, report: Callable[..., None]) -> None:
        from labelfleet.orchestrator.engines.train import plan_workers, run_training

        plan = plan_workers(current_capacity(), workers, self.device != "cpu")
        run_training(loop, state, report, *plan)
