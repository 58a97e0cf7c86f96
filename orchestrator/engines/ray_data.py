"""`Engine.stream` on Ray Data: CPU tasks load the items, and a pool of actors applies the model."""

import logging
import pickle
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa
import ray
import ray.data
from threadpoolctl import threadpool_limits

from labelfleet.orchestrator.engines.base import Task, load_and_apply
from labelfleet.orchestrator.engines.capacity import Amount
from labelfleet.orchestrator.engines.local import TASKS_ON_A_GPU
from labelfleet.orchestrator.engines.ray_tasks import (
    MOST_CRASHES,
    assigned_device,
    current_capacity,
)
from labelfleet.workers.errors import UserError
from labelfleet.workers.runtime import LESS_MEMORY, run_task

RETRIES = 2 * MOST_CRASHES  # Ray Data counts a lost node as a crash


def stream(
    load: Task, model: Task, weights: Any, items: Sequence[Any], gpus: float
) -> Iterator[Any]:
    """`gpus` is what each actor reserves."""
    capacity = current_capacity()
    need = Amount(1, gpus) if gpus else capacity.need(len(items), 0)
    actors = max(1, min(len(items), capacity.slots(need)))
    with _quiet():
        data: Any = ray.data.from_arrow([_packed(item) for item in items])
        _configure(data.context)
        rows: dict[str, Any] = {"batch_size": 1, "batch_format": "pyarrow"}
        if gpus:
            data = data.map_batches(_load, fn_args=[load], num_cpus=1, max_retries=RETRIES, **rows)
        else:  # an actor keeps its core, so none would be left for a task that loads
            model = partial(load_and_apply, load, model)
        at_once = TASKS_ON_A_GPU if gpus else 1
        pool = ray.data.ActorPoolStrategy(
            min_size=1,
            initial_size=actors,
            max_size=len(items),
            max_tasks_in_flight_per_actor=2 * at_once,
            max_concurrent_calls_per_actor=at_once,
            enable_true_multi_threading=True,
        )
        data = data.map_batches(
            _Model,
            fn_constructor_args=[model, weights, int(need.cpus)],
            compute=pool,
            num_cpus=0 if gpus else need.cpus,
            num_gpus=gpus,
            max_task_retries=RETRIES,
            **rows,
        )
        try:
            for batch in data.iter_batches(
                batch_size=1, batch_format="pyarrow", prefetch_batches=0
            ):
                if isinstance(result := _unpacked(batch), UserError):
                    raise result
                yield result
        except (ray.exceptions.RayActorError, ray.exceptions.WorkerCrashedError) as error:
            raise UserError(
                f"A process that computes features died {RETRIES + 1} times, most likely for lack "
                f"of memory. {LESS_MEMORY}"
            ) from error


def _configure(context: Any) -> None:
    context.enable_progress_bars = context.print_on_execution_start = False
    context.raise_original_map_exception = True
    context.execution_no_progress_timeout_s = -1  # a node may take long to come
    context.target_min_block_size = 0  # or small items would be joined into one task


@contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("ray.data")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            yield
    finally:
        logger.setLevel(level)


def _packed(value: Any) -> pa.Table:
    return pa.table({"value": pa.array([pickle.dumps(value, 5)], pa.large_binary())})


def _unpacked(row: pa.Table) -> Any:
    return pickle.loads(row["value"][0].as_buffer())


def _load(row: pa.Table, load: Task) -> pa.Table:
    try:
        return _packed(run_task(load, 1, "cpu", _unpacked(row)))
    except UserError as error:  # passed on as a value, so that Ray prints no traceback
        return _packed(error)


class _Model:
    def __init__(self, model: Task, weights: Any, threads: int) -> None:
        self.model, self.weights, self.threads = model, ray.get(weights), threads
        threadpool_limits(threads)

    def __call__(self, row: pa.Table) -> pa.Table:
        if isinstance(item := _unpacked(row), UserError):
            return row
        try:
            return _packed(
                run_task(self.model, self.threads, assigned_device(), self.weights, item)
            )
        except UserError as error:
            return _packed(error)
