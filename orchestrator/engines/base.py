"""The one seam between the driver and whatever runs its tasks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from labelfleet.orchestrator.engines.experiment import Experiment
from labelfleet.workers.features import Features
from labelfleet.workers.runtime import CpuFormats, cpu_formats

Task = Callable[..., Any]  # called as `task(*call, device=...)`
Calls = Iterable[tuple[Any, ...]]


class Engine(ABC):
    """Runs tasks. A *handle* stands for a value that lies where tasks can read it.

    A handle that is an argument of a call reaches the task as its value. One that lies inside an
    argument stays a handle, until the task gives it to `fetch`.
    """

    name: str

    @property
    @abstractmethod
    def device(self) -> str:
        """Where tasks that can use a GPU will run: cpu or cuda."""

    @abstractmethod
    def slots(self, gpu: bool) -> int:
        """How many tasks can run at once."""

    def machines(self, gpu: bool) -> int:
        """How many nodes can run tasks or, for tasks on a GPU, how many GPUs there are."""
        return 1

    @property
    def cpu_formats(self) -> CpuFormats:
        """The number formats that are fast on every CPU that runs tasks."""
        return cpu_formats()

    def can_read(self, files: Sequence[str]) -> bool:
        """Whether tasks find the same `files` as the driver does, judging by a few."""
        return True

    def can_write(self, folder: str) -> bool:
        """Whether the driver would find what tasks write into `folder`."""
        return True

    @property
    def fetch(self) -> Callable[[Any], Any]:
        """The function from a handle to its value. It can be sent to a task."""
        return _itself

    def share(self, value: Any) -> Any:
        """A handle of `value`, of which all tasks on a node read one copy."""
        return value

    def share_once(self, owner: object, value: Any) -> Any:
        """Like `share`, but the first handle serves for as long as `owner` lives."""
        return self.share(value)

    def share_features(self, features: Features) -> Features:
        """The same rows, in shards that any task can fetch."""
        return features

    @abstractmethod
    def map(self, function: Task, calls: Calls, count: int, gpu: bool) -> Iterator[tuple[int, Any]]:
        """Run one task for each of the `count` calls.

        Yields (number of the call, result) as tasks finish. `calls` is read only a little ahead.
        """

    def map_in_order(self, function: Task, calls: Calls, count: int, gpu: bool) -> Iterator[Any]:
        """The results alone, in the order of the calls."""
        return in_order(self.map(function, calls, count, gpu))

    def keep(self, function: Task, calls: Calls, count: int, gpu: bool) -> Iterator[Any]:
        """As `map_in_order`, but each result stays where it was made, and a handle comes back.

        A result that is lost with its node is made again, provided that the handles among its
        arguments came from `keep` too, or are still held.
        """
        return self.map_in_order(function, calls, count, gpu)

    def map_files(
        self, files: Sequence[str], function: Task, calls: Calls, count: int, keep: bool = False
    ) -> Iterator[Any]:
        """As `map_in_order` or `keep`, for tasks that read `files`.

        They run in the driver if only it can reach the files.
        """
        return (self.keep if keep else self.map_in_order)(function, calls, count, False)

    def stream(
        self, load: Task, model: Task, weights: Any, items: Sequence[Any], gpu: bool
    ) -> Iterator[Any]:
        """`model(weights, load(item))` of each item, in any order. `weights` is a handle.

        `load` runs on CPUs, and `model` in processes that last for the whole stream.
        """
        calls = ((load, model, weights, item) for item in items)
        return (result for _, result in self.map(load_and_apply, calls, len(items), gpu))

    def run_trials(self, experiment: Experiment) -> None:
        experiment.run_in_turn(self)

    def training_workers(self, wanted: int | None) -> int:
        """How many workers `train` can have; more than fit are refused."""
        return 1

    @abstractmethod
    def train(self, loop: Task, workers: int, state: Any, report: Callable[..., None]) -> None:
        """Run `loop(rank, workers, state, report)` on data-parallel workers."""


def _itself(value: Any) -> Any:
    return value


def load_and_apply(load: Task, model: Task, weights: Any, item: Any, *, device: str) -> Any:
    return model(weights, load(item, device=device), device=device)


def in_order(numbered: Iterable[tuple[int, Any]]) -> Iterator[Any]:
    early, turn = {}, 0
    for index, result in numbered:
        early[index] = result
        while turn in early:
            yield early.pop(turn)
            turn += 1


def threads_for(tasks: int, cores: int) -> int:
    """One core a task is the most efficient; only spare cores go to threads."""
    return max(1, cores // max(1, tasks))
