"""Tasks as threads of this process. The numerical libraries release the interpreter's lock."""

import itertools
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import cached_property
from typing import Any

import joblib
import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.engines.base import Calls, Engine, Task, threads_for
from labelfleet.workers.errors import UserError
from labelfleet.workers.runtime import has_cuda, run_task

TASKS_ON_A_GPU = 2
# Further arrays of one `keep` wait in temporary files, which are paged in as they are read.
MOST_KEPT_BYTES = 2**30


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

    def slots(self, gpu: bool) -> int:
        if not gpu or self.device == "cpu":
            return self.cores
        return int(1 / self.gpus_per_task) if self.gpus_per_task else TASKS_ON_A_GPU

    def keep(self, function: Task, calls: Calls, count: int, gpu: bool) -> Iterator[Any]:
        held = 0
        for result in self.map_in_order(function, calls, count, gpu):
            is_array = isinstance(result, np.ndarray) and result.dtype != object and result.size
            held += result.nbytes if is_array else 0
            yield _on_disk(result) if is_array and held > MOST_KEPT_BYTES else result

    def train(self, loop: Task, workers: int, state: Any, report: Callable[..., None]) -> None:
        run_task(loop, self.cores, self.device, 0, 1, state, report)

    def map(self, function: Task, calls: Calls, count: int, gpu: bool) -> Iterator[tuple[int, Any]]:
        device, slots = self.device if gpu else "cpu", self.slots(gpu)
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


def _on_disk(array: np.ndarray) -> np.ndarray:
    with tempfile.NamedTemporaryFile() as file:
        try:
            file.write(np.ascontiguousarray(array).data)
            file.flush()
        except OSError as error:
            raise storage.no_space(
                f"features to {tempfile.gettempdir()} (TMPDIR)", error
            ) from error
        # Unlike NumPy's, Arrow's mapping holds no file descriptor, of which a process has few.
        with pa.memory_map(file.name) as mapped:
            return np.frombuffer(mapped.read_buffer(), array.dtype).reshape(array.shape)
