"""The one seam between the driver and whatever runs its tasks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from labelfleet.workers.features import Features


class Engine(ABC):
    name: str

    @property
    @abstractmethod
    def device(self) -> str:
        """Where tasks that can use a GPU will run: cpu or cuda."""

    def share(self, value: Any) -> Any:
        """A handle that stands for `value` as an argument of many tasks, which read one copy."""
        return value

    def share_once(self, owner: object, value: Any) -> Any:
        """Like `share`, but the first handle serves for as long as `owner` lives."""
        return self.share(value)

    def share_features(self, features: Features) -> Features:
        """The same rows, in shards that any task can fetch."""
        return features

    @abstractmethod
    def map(
        self, function: Callable[..., Any], calls: Iterable[tuple[Any, ...]], count: int, gpu: bool
    ) -> Iterator[tuple[int, Any]]:
        """Run `function(*call, device=...)` as one task for each of the `count` calls.

        Yields (number of the call, result) as tasks finish. `calls` is read only a little ahead.
        """

    def map_in_order(
        self, function: Callable[..., Any], calls: Iterable[tuple[Any, ...]], count: int, gpu: bool
    ) -> Iterator[Any]:
        """The results alone, in the order of the calls."""
        return in_order(self.map(function, calls, count, gpu))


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
