"""Any network with its products rounded to 8-bit integers, which a compiler then computes as such.

As for VGG, the ranges come from drawn pictures, so an image's features depend on that image alone.
"""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from labelfleet.workers.vision.drawn_pictures import coarse_step, drawn_pictures


@torch.no_grad()
def fake_quantize(network: nn.Module, side: int) -> None:
    """Round the weights and inputs of each convolution and linear layer, in place."""
    ranges: dict[nn.Module, tuple[float, float]] = {}

    def record(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        ranges[layer] = float(inputs[0].min()), float(inputs[0].max())

    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    hooks = [layer.register_forward_pre_hook(record) for layer in layers]
    network(drawn_pictures(4, side))
    for hook in hooks:
        hook.remove()
    for layer, (low, high) in ranges.items():
        layer.register_forward_pre_hook(_RoundedInput(low, high))
        parametrize.register_parametrization(layer, "weight", _RoundedWeight(layer.weight))


class _RoundedInput:
    def __init__(self, low: float, high: float) -> None:
        self.zero = 128 if low < 0 else 0
        self.step = coarse_step(max(high, -low)) / (255 - self.zero)

    def __call__(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        return torch.fake_quantize_per_tensor_affine(inputs[0], self.step, self.zero, 0, 255)


class _RoundedWeight(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.steps = nn.Buffer((weight.abs().flatten(1).amax(1) / 127).clamp(min=1e-8))
        self.zeros = nn.Buffer(torch.zeros(len(weight), dtype=torch.int32))

    def forward(self, weight: Tensor) -> Tensor:
        return torch.fake_quantize_per_channel_affine(weight, self.steps, self.zeros, 0, -128, 127)
