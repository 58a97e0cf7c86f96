"""VGG's convolutions, stage by stage, in whichever arithmetic suits the device."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from labelfleet.workers.vision.winograd import WinogradStage

# Maps (n, c, h, w) to the float32 channel means before a pooling, and the maps after it.
Stage = Callable[[Tensor], tuple[Tensor, Tensor]]
# Values in a stage's input that a CPU works on at once. More would fall out of its cache.
CPU_STAGE_VALUES = 2**20


def convolutions_by_stage(layers: nn.Sequential) -> list[list[nn.Conv2d]]:
    return [
        [layer for layer in group if isinstance(layer, nn.Conv2d)]
        for pools, group in itertools.groupby(layers, lambda one: isinstance(one, nn.MaxPool2d))
        if not pools
    ]


def plain_stage(convolutions: Sequence[nn.Conv2d]) -> Stage:
    def stage(maps: Tensor) -> tuple[Tensor, Tensor]:
        for convolution in convolutions:
            maps = convolution(maps).relu_()
        return maps.mean((2, 3), dtype=torch.float32), functional.max_pool2d(maps, 2)

    return stage


def fastest_stages(
    groups: Sequence[Sequence[nn.Conv2d]], precision: str, device: str
) -> list[Stage]:
    if device != "cpu":
        return [plain_stage(group) for group in groups]
    if precision == "int8":
        from labelfleet.workers.vision.quantized import quantized_stages

        return [_in_parts(stage) for stage in quantized_stages(groups)]
    build = WinogradStage if precision == "float32" else plain_stage
    return [_in_parts(build(group)) for group in groups]


def through(stages: Iterable[Stage], maps: Tensor) -> tuple[list[Tensor], Tensor]:
    """Each stage's means, and the last maps."""
    found = []
    for stage in stages:
        means, maps = stage(maps)
        found.append(means)
    return found, maps


def _in_parts(whole: Stage) -> Stage:
    def stage(maps: Tensor) -> tuple[Tensor, Tensor]:
        values = max(64, maps.shape[1]) * maps.shape[2] * maps.shape[3]
        parts = [whole(part) for part in maps.split(max(1, CPU_STAGE_VALUES // values))]
        means, halved = zip(*parts, strict=True)
        return parts[0] if len(parts) == 1 else (torch.cat(means), torch.cat(halved))

    return stage
