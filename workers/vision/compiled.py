"""Any backbone on OpenVINO, which is the fastest runtime for a CPU.

A network is traced once, for pictures of any shape. The result can be kept in a folder.
"""

import importlib
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from labelfleet.workers.vision.backbones import Backbone
from labelfleet.workers.vision.tracing import to_onnx

# Without this module, OpenVINO neither reports to its maker nor writes an id into the home folder.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
openvino = importlib.import_module("openvino")

log = logging.getLogger(__name__)

PRECISIONS = {"float32": "f32", "bfloat16": "bf16", "int8": "f32"}  # int8 is in the network itself
# Of the traced network beside torch's, as a share of an output's length. In int8, one level that
# rounds the other way changes all that follows.
LARGEST_ERROR, LARGEST_INT8_ERROR = 1e-3, 0.1
SMALL_WEIGHTS = 2**27  # bytes


def compiled_backbone(
    build: Callable[[], Backbone], shapes: list[tuple[int, int]], precision: str, file: str | None
) -> Backbone | None:
    """None if the network cannot be traced. `build` gives it on torch, and `file` lacks a suffix.

    It is traced at the first of `shapes`, and must then give torch's values at each.
    """
    core, model = openvino.Core(), None
    with suppress(RuntimeError):  # missing or damaged
        model = file and core.read_model(f"{file}.xml")
    if not model:
        try:
            tolerance = LARGEST_INT8_ERROR if precision == "int8" else LARGEST_ERROR
            model = _trace(core, _Outputs(build()).eval(), shapes, tolerance)
        except (RuntimeError, openvino.frontend.OpConversionFailure) as error:
            log.debug("The backbone stays on torch: %s", error)
            return None
        if file:
            with suppress(OSError, RuntimeError):
                _save(model, file)
    return _Compiled(core, model, PRECISIONS[precision])


class _Outputs(nn.Module):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        vectors, maps = self.backbone(images.permute(0, 3, 1, 2))
        return *vectors, maps


@torch.inference_mode(False)
@torch.no_grad()
def _trace(core: Any, network: nn.Module, shapes: list[tuple[int, int]], tolerance: float) -> Any:
    generator = torch.Generator().manual_seed(0)
    example = torch.randn(2, *shapes[0], 3, generator=generator)
    graph = to_onnx(network, example, [0, 1, 2] if len(shapes) > 1 else [0], None)
    model = core.read_model(graph.SerializeToString())
    for node in model.get_ops():  # OpenVINO smooths as torch does only in its modes for Pillow
        if node.get_type_name() == "Interpolate" and node.get_attributes()["antialias"]:
            is_cubic = node.get_attributes()["mode"] == "cubic"
            node.set_attribute("mode", "bicubic_pillow" if is_cubic else "bilinear_pillow")
    exact = core.compile_model(model, "CPU", _settings("f32", torch.get_num_threads(), 1))
    for shape in shapes:
        images = torch.randn(1, *shape, 3, generator=generator)
        for found, expected in zip(exact(images.numpy()).to_tuple(), network(images), strict=True):
            if not (torch.from_numpy(found) - expected).norm() <= tolerance * expected.norm():
                raise RuntimeError(f"its trace gives other values at {shape}")
    return model


def _save(model: Any, file: str) -> None:
    os.makedirs(os.path.dirname(file), exist_ok=True)
    with tempfile.TemporaryDirectory(dir=os.path.dirname(file)) as folder:
        openvino.save_model(model, f"{folder}/model.xml", compress_to_fp16=False)
        for suffix in (".bin", ".xml"):  # a reader looks for the second
            os.replace(f"{folder}/model{suffix}", file + suffix)


def _settings(precision: str, threads: int, streams: int) -> dict[str, Any]:
    return {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": threads * streams,
        "NUM_STREAMS": streams,
        "ENABLE_CPU_PINNING": False,  # or every process would take the same cores
    }


class _Compiled(Backbone):
    """It has a stream, with the caller's number of threads, for each caller at a time."""

    def __init__(self, core: Any, model: Any, precision: str) -> None:
        super().__init__()
        self.core, self.model, self.precision = core, model, precision
        weights = sum(op.get_byte_size() for op in model.get_ops() if hasattr(op, "get_byte_size"))
        # Small batches stay in a core's cache, but each must read all the weights.
        if precision == "f32" and weights < SMALL_WEIGHTS:
            self.best_batch_pixels = 2 * 224**2
        self.lock, self.callers = threading.Lock(), 0
        self.compiled: dict[int, tuple[int, Any]] = {}  # by threads: the streams, and the model

    def forward(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        threads = torch.get_num_threads()
        with self.lock:
            self.callers += 1
            streams, compiled = self.compiled.get(threads, (0, None))
            if streams < self.callers:
                streams = max(self.callers, 2 * streams)
                settings = _settings(self.precision, threads, streams)
                compiled = self.core.compile_model(self.model, "CPU", settings)
                self.compiled[threads] = streams, compiled
        try:
            pixels = images.permute(0, 2, 3, 1).contiguous().numpy()
            outputs = compiled.create_infer_request().infer(pixels, share_inputs=True)
        finally:
            with self.lock:
                self.callers -= 1
        *vectors, maps = map(torch.from_numpy, outputs.to_tuple())
        return vectors, maps
