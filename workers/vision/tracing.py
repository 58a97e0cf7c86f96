"""A torch network as an ONNX graph."""

import logging
import warnings
from typing import Any

import torch
from torch import Tensor, nn


def to_onnx(network: nn.Module, example: Tensor, free_axes: list[int], opset: int | None) -> Any:
    """A `ModelProto`. The example's free axes must be longer than 1, and differ in length."""
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    shapes = (dict.fromkeys(free_axes, torch.export.Dim.AUTO),)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network, (example,), dynamic_shapes=shapes, opset_version=opset, verbose=False
        )
    assert program is not None
    return program.model_proto
