"""Any network with its products rounded to 8-bit integers, which a compiler then computes as such.

As for VGG, the ranges come from drawn pictures, so an image's features depend on that image alone.
"""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.onnx.ops import symbolic

from labelfleet.workers.vision.drawn_pictures import coarse_step, drawn_pictures


@torch.no_grad()
def fake_quantize(network: nn.Module, side: int, onnx_integers: bool = True) -> None:
    """Round the weights and inputs of each convolution and linear layer, in place.

    With `onnx_integers`, a trace holds ONNX's operators for integers; otherwise it rounds floats.
    """
    ranges: dict[nn.Module, tuple[float, float]] = {}

    def record(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        ranges[layer] = float(inputs[0].min()), float(inputs[0].max())

    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    hooks = [layer.register_forward_pre_hook(record) for layer in layers]
    network(drawn_pictures(4, side))
    for hook in hooks:
        hook.remove()
    for layer, (low, high) in ranges.items():
        layer.register_forward_pre_hook(_RoundedInput(low, high, onnx_integers))
        rounded = _RoundedWeight(weight := layer.get_parameter("weight"))
        if onnx_integers:
            parametrize.register_parametrization(layer, "weight", rounded)
        else:
            weight.copy_(rounded(weight))


class _RoundedInput:
    def __init__(self, low: float, high: float, onnx_integers: bool) -> None:
        self.zero, self.onnx_integers = 128 if low < 0 else 0, onnx_integers
        self.step = coarse_step(max(high, -low)) / (255 - self.zero)

    def __call__(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        values = inputs[0]
        if not (self.onnx_integers and torch.onnx.is_in_onnx_export()):
            return (values / self.step).round().clamp(-self.zero, 255 - self.zero) * self.step
        scale = torch.tensor(self.step), torch.tensor(self.zero, dtype=torch.uint8)
        levels = symbolic("QuantizeLinear", (values, *scale), dtype=torch.uint8, shape=values.shape)
        return _dequantized(levels, *scale)


class _RoundedWeight(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        steps = (weight.abs().flatten(1).amax(1) / 127).clamp(min=1e-8)
        self.steps = nn.Buffer(steps.view(-1, *[1] * (weight.ndim - 1)))
        self.levels = nn.Buffer((weight / self.steps).round().to(torch.int8).contiguous())

    def forward(self, weight: Tensor) -> Tensor:
        if torch.onnx.is_in_onnx_export():
            return _dequantized(self.levels, self.steps.flatten())
        return self.levels * self.steps


def _dequantized(levels: Tensor, *scale: Tensor) -> Tensor:
    inputs = (levels, *scale)
    return symbolic(
        "DequantizeLinear", inputs, {"axis": 0}, dtype=torch.float32, shape=levels.shape
    )
