"""The workers that train one network together: a torch process group, or this process alone."""

from typing import Any, TypeVar

import numpy as np
from torch import distributed, nn

T = TypeVar("T")


class Team:
    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def share(self, places: np.ndarray) -> np.ndarray:
        """This worker's part, which may be empty."""
        return np.array_split(places, self.size)[self.rank]

    def gather(self, value: T) -> list[T]:
        """Every worker's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def synchronized(self, network: nn.Module) -> Any:
        """`network` with the first worker's weights, and gradients averaged over all workers."""
        if self.size == 1:
            return network
        return nn.parallel.DistributedDataParallel(
            network, broadcast_buffers=False, gradient_as_bucket_view=True
        )
