"""VGG's stages in 8-bit integers, on ONNX Runtime.

The ranges come from drawn pictures, not from the user's, so an image's features depend on that
image alone. Weights keep to 7 bits, so that no processor's 16-bit partial sums overflow.
"""

import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from labelfleet.workers.vision.drawn_pictures import coarse_step, drawn_pictures

# Read at the import. Otherwise it reports to its maker, and stores an id in the home folder.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
from onnx import TensorProto, helper, numpy_helper

LARGEST_WEIGHT = 63
INPUT_STEP, INPUT_ZERO = 2.7 / 127, 128  # normalized colours lie between -2.2 and 2.7
# For each stage, the highest level as a share of the drawn pictures' strongest response. Their
# edges are harder than a photograph's, but they hold no objects for the last layers to find.
CEILINGS = (0.8, 0.8, 0.8, 1.0, 1.0)


def quantized_stages(stages: Sequence[Sequence[nn.Conv2d]]) -> list["QuantizedStage"]:
    """The first takes floats and the last gives them; between them the maps are bytes."""
    maps, steps, built = drawn_pictures(), [INPUT_STEP], []
    for convolutions, ceiling in zip(stages, CEILINGS, strict=True):
        steps = steps[-1:]
        for convolution in convolutions:
            maps = convolution(maps).relu_()
            steps.append(coarse_step(ceiling * float(maps.max())) / 255)
        ends = (convolutions is stages[0], convolutions is stages[-1])
        built.append(QuantizedStage(convolutions, steps, *ends))
        maps = functional.max_pool2d(maps, 2)
    return built


class QuantizedStage:
    """A `vgg.Stage`. `steps` are the worth of one level, before and after each layer."""

    def __init__(
        self, convolutions: Sequence[nn.Conv2d], steps: Sequence[float], first: bool, last: bool
    ) -> None:
        self.step, self.first, self.last = steps[-1], first, last
        self.model = _model(convolutions, steps, INPUT_ZERO * first)
        self.session = functools.cache(functools.partial(_session, self.model))

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if self.first:
            images = (images / INPUT_STEP + INPUT_ZERO).round_().clamp_(0, 255).to(torch.uint8)
        pixels = images.permute(0, 2, 3, 1).contiguous().numpy()
        whole, halved = self.session(torch.get_num_threads()).run(None, {"pixels": pixels})
        # Lines first, in 32-bit integers, which is exact and the quickest way through memory.
        sums = whole.sum(1, dtype=np.uint32).sum(1)
        means = torch.from_numpy(sums / whole[0, ..., 0].size).float() * self.step
        maps = torch.from_numpy(halved)
        return means, (maps * self.step if self.last else maps).permute(0, 3, 1, 2)


def _session(model: bytes, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_cpu_mem_arena = False  # or each stage would keep its largest maps for ever
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _model(convolutions: Sequence[nn.Conv2d], steps: Sequence[float], zero: int) -> bytes:
    """Channels last, in and out: the runtime computes that way, and drops the transposes."""
    constants: list[TensorProto] = []
    nodes: list[Any] = []

    def constant(value: Any) -> str:
        constants.append(numpy_helper.from_array(np.asarray(value), f"constant{len(constants)}"))
        return constants[-1].name

    def node(kind: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(kind, inputs, [f"value{len(nodes)}"], **attributes))
        return f"value{len(nodes) - 1}"

    maps = node("Transpose", "pixels", perm=[0, 3, 1, 2])
    for convolution, before, after in zip(convolutions, steps, steps[1:], strict=False):
        assert convolution.bias is not None
        levels, filter_steps = _rounded(convolution.weight)
        bias = (convolution.bias / (filter_steps * before)).round().clamp(-(2**30), 2**30).int()
        values = (
            *(np.float32(before), np.uint8(zero)),
            *(levels, filter_steps, np.int8(0)),
            *(np.float32(after), np.uint8(0)),  # no level below zero, which is the ReLU
            bias,
        )
        maps, zero = node("QLinearConv", maps, *map(constant, values), pads=[1] * 4), 0
    halved = node("MaxPool", maps, kernel_shape=[2, 2], strides=[2, 2])
    results = [node("Transpose", one, perm=[0, 2, 3, 1]) for one in (maps, halved)]
    shape = (None, None, None, convolutions[0].in_channels)
    inputs = [helper.make_tensor_value_info("pixels", TensorProto.UINT8, shape)]
    outputs = [helper.make_tensor_value_info(name, TensorProto.UINT8, None) for name in results]
    graph = helper.make_graph(nodes, "stage", inputs, outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return bytes(model.SerializeToString())


def _rounded(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Integer filters, and the step of each.

    Each tap passes its rounding error on to a neighbour. Maps are smooth, so the errors cancel.
    """
    steps = (weight.abs().amax((1, 2, 3)) / LARGEST_WEIGHT).clamp(min=1e-8)
    taps = (weight / steps.view(-1, 1, 1, 1)).permute(2, 3, 0, 1).contiguous().flatten(0, 1)
    error = torch.zeros_like(taps[0])
    for place in (0, 1, 2, 5, 8, 7, 6, 3, 4):
        error += taps[place]
        torch.round(error, out=taps[place]).clamp_(-LARGEST_WEIGHT, LARGEST_WEIGHT)
        error -= taps[place]
    return taps.to(torch.int8).permute(1, 2, 0).reshape(weight.shape), steps
