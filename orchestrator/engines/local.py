"""Tasks as threads of this process. The numerical libraries release the interpreter's lock."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import cached_property
from typing import Any

import joblib
from threadpoolctl import threadpool_limits

from labelfleet.orchestrator.engines.base import Engine, threads_for
from labelfleet.workers.errors import UserError
from labelfleet.workers.runtime import has_cuda, run_task

TASKS_ON_A_GPU = 2


class LocalEngine(Engine):
    name = "local"

    def __init__(self, gpus_per_task: float | None = None, cores: int | None = None) -> None:
        self.gpus_per_task = gpus_per_task
        self.cores = cores or joblib.cpu_count()
        if gpus_per_task and not has_cuda():
            raise UserError("--gpus-per-task asks for a GPU, and this machine has none.")

    @cached_property
    def device(self) -> str:
        return "cuda" if self.gpus_per_task != 0 and has_cuda() else "cpu"

    def map(
        self, function: Callable[..., Any], calls: Iterable[tuple[Any, ...]], count: int, gpu: bool
    ) -> Iterator[tuple[int, Any]]:
        device = self.device if gpu else "cpu"
        slots = self.cores
        if device != "cpu":
            slots = int(1 / self.gpus_per_task) if self.gpus_per_task else TASKS_ON_A_GPU
        threads = threads_for(min(count, slots), self.cores)
        waiting = enumerate(calls)
        running: dict[Future[Any], int] = {}
        torch = sys.modules.get("torch")
        threads_before = torch and torch.get_num_threads()
        pool = ThreadPoolExecutor(slots)
        try:
            with threadpool_limits(threads):
                while True:
                    for index, call in itertools.islice(waiting, slots + 1 - len(running)):
                        running[pool.submit(run_task, function, threads, device, *call)] = index
                    if not running:
                        return
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        yield running.pop(future), future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            if torch:
                torch.set_num_threads(threads_before)
