"""The workers that train one network together: a torch process group, or this process alone."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

T = TypeVar("T")


class ProcessGroup:
    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def shard(self, places: np.ndarray) -> np.ndarray:
        """This worker's part, which may be empty."""
        return np.array_split(places, self.size)[self.rank]

    def gather(self, value: T) -> list[T]:
        """Every worker's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def concatenate(self, parts: list[T]) -> list[T]:
        return [part for theirs in self.gather(parts) for part in theirs]

    def sync_batch_norm(self) -> AbstractContextManager[Any]:
        """Within it, batch norm takes its statistics from the rows of all workers."""
        return nullcontext() if self.size == 1 else _SharedStatistics()

    def synchronized(self, network: nn.Module) -> Any:
        """`network` with the first worker's weights, and gradients averaged over all workers."""
        if self.size == 1:
            return network
        return nn.parallel.DistributedDataParallel(
            network, broadcast_buffers=False, gradient_as_bucket_view=True
        )


class _SharedStatistics(TorchFunctionMode):
    """torch's SyncBatchNorm runs only on GPUs, and timm's norms are not its modules."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.batch_norm and kwargs["training"]:
            return _batch_norm(*args, **kwargs)
        return func(*args, **kwargs or {})


def _batch_norm(
    inputs: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    values, axes = inputs.float(), [0, *range(2, inputs.ndim)]
    variance, mean = (one.double() for one in torch.var_mean(values, axes, correction=0))
    moments = torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
    count, first, second = _Sum.apply(moments * (values.numel() // len(mean)))
    mean, variance = (first / count).float(), (second / count - (first / count).square()).float()
    with torch.no_grad():
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * (count / (count - 1)).float(), momentum)
    factor = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * factor
    shape = (-1, *[1] * (inputs.ndim - 2))
    return torch.addcmul(shift.view(shape), values, factor.view(shape)).to(inputs.dtype)


class _Sum(torch.autograd.Function):
    """The sum over all workers, whose gradient is such a sum too."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        distributed.all_reduce(total := values.contiguous().clone())
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _Sum.forward(context, gradients[0])
