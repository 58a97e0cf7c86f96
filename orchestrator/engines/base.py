"""The one seam between the driver and whatever runs its tasks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from workers.features import Features


class Engine(ABC):
    name: str

    @property
    @abstractmethod
    def device(self) -> str:
        """Where tasks that can use a GPU will run: cpu or cuda."""

    def share(self, value: Any) -> Any:
        """A handle that stands for `value` as an argument of many tasks, which read one copy."""
        return value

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


def threads_for(tasks: int, cores: int) -> int:
    """One core a task is the most efficient; only spare cores go to threads."""
    return max(1, cores // max(1, tasks))
