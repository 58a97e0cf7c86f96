"""Data-parallel training on Ray Train, which restarts the workers from a checkpoint if one dies.

Train's storage is a temporary folder on the driver's node, where its controller runs too. Workers
reach that folder through tasks on that node, so the nodes need no shared disk.
"""

import ipaddress
import os
import secrets
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Client, Listener
from typing import Any
from unittest import mock

import ray
import torch
from ray import train
from ray.train.torch import TorchConfig, TorchTrainer

from labelfleet.orchestrator.engines.capacity import Amount, Capacity
from labelfleet.orchestrator.engines.ray_tasks import assigned_device
from labelfleet.orchestrator.storage.models import load_model, save_model
from labelfleet.workers.errors import UserError
from labelfleet.workers.finetuning.job import Report
from labelfleet.workers.runtime import run_task
from labelfleet.workers.units import Model

RESTARTS = 3
THREADS_BESIDE_A_GPU = 4
STATE = "state.safetensors"


def plan_workers(capacity: Capacity, workers: int | None, on_gpus: bool) -> tuple[int, Amount]:
    """How many workers, and what each reserves. More than fit would wait for ever."""
    least = Amount(1, int(on_gpus))
    nodes, room = [node for node in capacity.nodes if node.holds(least)], capacity.slots(least)
    # On one node, threads share a step's work more cheaply than processes do.
    workers = workers or max(1, room if on_gpus else len(nodes))
    if workers > room:
        if not (capacity.promised and capacity.promised.holds(least)):
            raise UserError(f"--workers {workers}: each takes {least}, and {room} fit.")
        coming = -(-(workers - room) // capacity.promised.holds(least))
        capacity = Capacity(capacity.nodes + (capacity.promised,) * coming)
    most = THREADS_BESIDE_A_GPU if on_gpus else int(max(node.cpus for node in nodes))
    amounts = (Amount(cpus, least.gpus) for cpus in range(most, 0, -1))
    return workers, next(one for one in amounts if capacity.slots(one) >= workers)


def run_training(
    loop: Callable[..., None], state: Model | None, report: Report, workers: int, each: Amount
) -> None:
    private = ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback
    # The controller takes one report at each check, and a worker waits for that.
    environment = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25"}
    environment |= {"RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0"} if private else {}
    with (
        tempfile.TemporaryDirectory(prefix="labelfleet", ignore_cleanup_errors=True) as scratch,
        Listener(family="AF_UNIX") as listener,
        mock.patch.dict(os.environ, environment),
    ):
        relay, node = _Relay(listener.address), ray.get_runtime_context().get_node_id()
        start = [ray.put(loop), ray.put(state)]
        trainer = (_PrivateTrainer if private else TorchTrainer)(
            _train_loop,
            train_loop_config={"start": start, "node": node, "threads": int(each.cpus)},
            torch_config=_LoopbackConfig(folder=scratch) if private else TorchConfig(),
            scaling_config=train.ScalingConfig(
                num_workers=workers,
                use_gpu=bool(each.gpus),
                resources_per_worker={"CPU": each.cpus, "GPU": each.gpus},
            ),
            run_config=train.RunConfig(
                name="finetune",
                storage_path=scratch,
                checkpoint_config=train.CheckpointConfig(num_to_keep=1),
                failure_config=train.FailureConfig(max_failures=RESTARTS),
                callbacks=[relay],  # type: ignore[list-item]
            ),
        )
        # In the main thread, Ray Train would turn Ctrl-C into an exit status of 0.
        threading.Thread(target=relay.fit, args=(trainer,), daemon=True).start()
        while True:
            with listener.accept() as connection:
                if (message := connection.recv()) is None:
                    return
                if isinstance(message, Exception):
                    raise message
                metrics, folder = message
                report(metrics, folder and load_model(f"{folder}/{STATE}"))
                connection.send("stored")


@dataclass
class _Relay(train.UserCallback):
    """Train calls it in the controller's process. Once the driver is gone, it ends the run."""

    address: Any

    def send(self, message: Any) -> None:
        with Client(self.address) as connection:
            connection.send(message)
            connection.recv()

    def after_report(self, run_context: Any, metrics: Any, checkpoint: Any) -> None:
        self.send((metrics[0], checkpoint and checkpoint.path))

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        for error in worker_exceptions.values():
            if isinstance(error, UserError):  # a restart would not mend it
                self.send(error)

    def fit(self, trainer: TorchTrainer) -> None:
        failure = None
        try:
            trainer.fit()
        except Exception as error:
            failure = ChildProcessError(
                f"The workers keep failing. The same command resumes from the last epoch.\n{error}"
            )
        with suppress(OSError, EOFError):
            self.send(failure)


def _train_loop(config: dict[str, Any]) -> None:
    context = train.get_context()

    def on_driver_node(function: Callable[..., Any], *arguments: Any) -> Any:
        here = {"ray.io/node-id": config["node"]}
        task = ray.remote(num_cpus=0, label_selector=here, scheduling_strategy="DEFAULT")(function)
        return ray.get(task.remote(*arguments))

    def report(metrics: dict[str, Any], state: Model | None) -> None:
        checkpoint = None
        if state:
            folder = f"{context.get_storage().experiment_fs_path}/{secrets.token_hex(8)}"
            on_driver_node(save_model, f"{folder}/{STATE}", state)
            checkpoint = train.Checkpoint(folder)
        train.report(metrics, checkpoint, None, train.CheckpointUploadMode.NO_UPLOAD)

    loop, state = ray.get(config["start"])
    if checkpoint := train.get_checkpoint():
        state = on_driver_node(load_model, f"{checkpoint.path}/{STATE}")
    rank, size = context.get_world_rank(), context.get_world_size()
    run_task(loop, config["threads"], assigned_device(), rank, size, state, report)


class _PrivateTrainer(TorchTrainer):
    """Without two helper processes that take seconds each to start, and have no work here."""

    def _create_default_callbacks(self) -> list[Any]:
        # The cleaner would also wait for the dashboard, which an embedded Ray lacks.
        idle = ("PlacementGroupCleanerCallback", "DatasetsCallback")
        usual = super()._create_default_callbacks()  # type: ignore[misc]
        return [callback for callback in usual if type(callback).__name__ not in idle]


@dataclass
class _LoopbackConfig(TorchConfig):
    """Workers of one machine meet in a file: torch's TCP store listens on every interface."""

    folder: str = ""

    @property
    def backend_cls(self) -> type:
        class Backend(super().backend_cls):  # type: ignore[misc]
            def on_start(self, worker_group: Any, config: _LoopbackConfig) -> None:
                file = os.path.join(config.folder, secrets.token_hex(8))  # new for each restart
                size = len(worker_group)
                ray.get(
                    [
                        worker_group.execute_single_async(
                            rank, _join, file, rank, size, config.timeout_s
                        )
                        for rank in range(size)
                    ]
                )

        return Backend


def _join(file: str, rank: int, size: int, seconds: int) -> None:
    interface = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    if size > 1:
        torch.distributed.init_process_group(
            "nccl" if ray.get_gpu_ids() else "gloo",
            store=torch.distributed.FileStore(file, size),
            rank=rank,
            world_size=size,
            timeout=timedelta(seconds=seconds),
        )
