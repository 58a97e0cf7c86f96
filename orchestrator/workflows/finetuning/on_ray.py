"""The fine-tuning loop on Ray Train's workers, restarted from a checkpoint when one dies."""

import ipaddress
import logging
import os
import secrets
import sys
import tempfile
import threading
from concurrent.futures import Future, wait
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from unittest import mock

import ray
import torch
from ray import train
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from labelfleet.orchestrator.workflows.finetuning.crew import Crew
from labelfleet.orchestrator.workflows.finetuning.mailbox import Mailbox
from labelfleet.workers.errors import UserError
from labelfleet.workers.finetuning.assignment import Advanced, Assignment, Event, Notify, Refused
from labelfleet.workers.finetuning.loop import fine_tune
from labelfleet.workers.finetuning.team import Team
from labelfleet.workers.runtime import run_task
from labelfleet.workers.units import Model

log = logging.getLogger(__name__)

RESTARTS = 3
POLL_SECONDS = 0.25
ONE_MACHINE = {
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
}


def run_on_ray(assignment: Assignment, crew: Crew, state: Model | None, notify: Notify) -> None:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    mailbox: Any = ray.remote(Mailbox).options(num_cpus=0, scheduling_strategy=here).remote(state)
    private = ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback
    with tempfile.TemporaryDirectory(prefix="labelfleet", ignore_cleanup_errors=True) as scratch:
        trainer = (_PrivateTrainer if private else TorchTrainer)(
            _work,
            train_loop_config={
                "assignment": ray.put(assignment),
                "mailbox": mailbox,
                "threads": int(crew.each.cpus),
            },
            torch_config=_LoopbackConfig(folder=scratch) if private else TorchConfig(),
            scaling_config=train.ScalingConfig(
                num_workers=crew.workers,
                use_gpu=bool(crew.each.gpus),
                resources_per_worker={"CPU": crew.each.cpus, "GPU": crew.each.gpus},
            ),
            run_config=train.RunConfig(
                name="finetune",
                storage_path=scratch,  # the default is in the home folder
                failure_config=train.FailureConfig(max_failures=RESTARTS),
            ),
        )
        try:
            with mock.patch.dict(os.environ, ONE_MACHINE if private else {}):
                _follow(trainer, mailbox, notify)
        finally:
            ray.kill(mailbox)  # which also stops the workers after an interrupt


def _follow(trainer: TorchTrainer, mailbox: Any, notify: Notify) -> None:
    """Pass the workers' events on while the trainer runs."""
    outcome: Future[Any] = Future()

    def fit() -> None:
        try:
            outcome.set_result(trainer.fit())
        except BaseException as error:
            outcome.set_exception(error)

    # In the main thread, Ray Train would also turn Ctrl-C into an exit status of 0.
    threading.Thread(target=fit, daemon=True).start()
    done, refusal = False, None
    while not done:
        done = bool(wait([outcome], POLL_SECONDS).done)
        for event in ray.get(mailbox.collect.remote()):
            if isinstance(event, Refused):
                refusal = event.message
            else:
                notify(event)
    if refusal:
        raise UserError(refusal)
    try:
        outcome.result()
    except train.TrainingFailedError as error:
        raise ChildProcessError(
            f"The workers keep failing. The same command resumes from the last epoch.\n{error}"
        ) from error


def _work(config: dict[str, Any]) -> None:
    context, mailbox = train.get_context(), config["mailbox"]

    def notify(event: Event) -> None:
        sent = mailbox.send.remote(event)
        if not isinstance(event, Advanced):  # a step does not wait for its progress report
            ray.get(sent)

    if ray.get(mailbox.refused.remote()):
        return
    device = get_device().type if ray.get_gpu_ids() else "cpu"
    team = Team(context.get_world_rank(), context.get_world_size())
    assignment, state = ray.get([config["assignment"], mailbox.latest.remote()])
    try:
        run_task(fine_tune, config["threads"], device, assignment, team, state, notify)
    except UserError as error:
        notify(Refused(str(error)))
        if team.size > 1:
            raise  # the others may be waiting for this one, and only a restart ends that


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
