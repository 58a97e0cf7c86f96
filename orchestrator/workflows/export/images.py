"""From pictures of any size to features, as `workers.vision` computes them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from labelfleet.orchestrator.workflows.export.graph import OPSET, Value, concatenate
from labelfleet.workers.errors import UserError
from labelfleet.workers.vision import quantized, vgg
from labelfleet.workers.vision.backbones import is_vgg, load_network, timm_depths
from labelfleet.workers.vision.extraction import Extractor
from labelfleet.workers.vision.fake_quantization import fake_quantize
from labelfleet.workers.vision.preprocessing import SMALLEST_SIDE, Preprocessing
from labelfleet.workers.vision.tracing import to_onnx

# Pillow's filters, in the terms of ONNX's Resize.
FILTERS: dict[str, dict[str, Any]] = {
    "bilinear": {"mode": "linear"},
    "bicubic": {"mode": "cubic", "cubic_coeff_a": -0.5},
}


def image_features(
    image: Value, extractor: Extractor, weights: Mapping[str, np.ndarray], block: int
) -> Value:
    """From (batch, height, width, 3) uint8 to vectors or, for a `block` above 0, maps."""
    steps = extractor.preprocessing
    mean, std = (255 * np.reshape(one, (3, 1, 1)) for one in (steps.mean, steps.std))
    inputs = (resized(image, steps) - mean) / std
    network = _Network(extractor.name, weights, bool(block)).eval()
    if extractor.precision == "int8" and is_vgg(extractor.name):
        found = _vgg_in_int8(inputs, network)
    else:
        if extractor.precision == "int8":
            # In floats, since the integer sums of a runtime can overflow on a CPU without VNNI.
            fake_quantize(network, steps.size, onnx_integers=False)
        [found] = inputs.graph.inline(_traced(network, steps), inputs)
    if not block:
        return found
    side = network(torch.zeros(1, 3, steps.size, steps.size)).shape[-1]
    pooled = found.apply("Transpose", perm=[0, 2, 3, 1]).apply("Reshape", [0, 0, 0, -1, block])
    return _centred(pooled.reduce("Max", 4, keep=False), side, first_axis=1)


def resized(image: Value, steps: Preprocessing) -> Value:
    """(batch, 3, height, width) float32 whole numbers."""
    if steps.interpolation not in FILTERS:
        raise UserError(f"ONNX cannot resize by {steps.interpolation}, as this backbone does.")
    sides = image.apply("Shape", start=1, end=3).cast(np.float64)
    scale = steps.size / sides.reduce("Max", 0)
    sides = sides * (scale if steps.fit == "scale" else scale.minimum(1))
    if steps.fit == "stretch":
        sides = sides.like([steps.size] * 2)
    elif steps.fit == "pad":
        sides = sides.apply("Round").maximum(1)
    else:
        counts = (sides / steps.multiple).apply("Round").minimum(steps.size // steps.multiple)
        sides = counts.maximum(-(-SMALLEST_SIDE // steps.multiple)) * steps.multiple
    pixels = image.apply("Transpose", perm=[0, 3, 1, 2]).cast(np.float32)
    settings = FILTERS[steps.interpolation] | {"antialias": 1, "exclude_outside": 1}
    wanted = concatenate([pixels.apply("Shape", end=2), sides.cast(np.int64)], 0)
    # Pillow resizes the lines first, and rounds after each pass.
    for changed in ([False, False, False, True], [False, False, True, True]):
        shape = wanted.where(np.array(changed), pixels.apply("Shape"))
        pixels = pixels.apply("Resize", None, None, shape, **settings)
        pixels = (pixels + 0.5).apply("Floor").clip(0, 255)
    return _centred(pixels, steps.size, first_axis=2) if steps.fit == "pad" else pixels


def _centred(maps: Value, side: int, first_axis: int) -> Value:
    margins = side - maps.apply("Shape", start=first_axis, end=first_axis + 2)
    pads = concatenate([margins / 2, margins - margins / 2], 0)
    return maps.apply("Pad", pads, None, [first_axis, first_axis + 1])


class _Network(nn.Module):
    """A backbone in plain float32 operations. It gives its last maps, or else its vectors."""

    def __init__(self, name: str, weights: Mapping[str, np.ndarray], gives_maps: bool) -> None:
        super().__init__()
        self.name, self.gives_maps = name, gives_maps
        self.model = load_network(name, weights).to(memory_format=torch.contiguous_format)

    def forward(self, images: Tensor) -> Tensor:
        def root(means: Tensor) -> Tensor:
            return means.sign() * means.abs().sqrt()

        if is_vgg(self.name):
            groups = vgg.convolutions_by_stage(self.model.features)
            means, maps = vgg.through(map(vgg.plain_stage, groups), images)
            vectors = list(map(root, means))
        else:
            vectors, maps = timm_depths(self.model, images, root)
        return maps if self.gives_maps else torch.cat(vectors, 1)


def _traced(network: _Network, steps: Preprocessing) -> onnx.ModelProto:
    is_square = steps.fit in ("pad", "stretch")
    sides = (steps.size, steps.size) if is_square else (8 * steps.multiple, 12 * steps.multiple)
    try:
        return to_onnx(network, torch.zeros(2, 3, *sides), [0] if is_square else [0, 2, 3], OPSET)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"torch cannot write {network.name} as ONNX: {cause}") from error


def _vgg_in_int8(inputs: Value, network: _Network) -> Value:
    levels = (inputs / quantized.INPUT_STEP + quantized.INPUT_ZERO).apply("Round").clip(0, 255)
    maps, means = levels.cast(np.uint8).apply("Transpose", perm=[0, 2, 3, 1]), []
    stages = quantized.quantized_stages(vgg.convolutions_by_stage(network.model.features))
    for stage in stages:
        whole, maps = inputs.graph.inline(onnx.load_from_string(stage.model), maps)
        means.append(whole.cast(np.float32).reduce("Mean", 1, 2, keep=False) * stage.step)
    if network.gives_maps:
        return (maps.cast(np.float32) * stages[-1].step).apply("Transpose", perm=[0, 3, 1, 2])
    return concatenate(means).apply("Sqrt")
