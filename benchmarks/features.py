"""VGG16 features, from JPEG files to arrays, beside torchvision, ONNX Runtime and OpenVINO.

python -m benchmarks.features

All sides use every core, the same weights and 224 px, and are warmed up first. The two runtimes
have their default settings, and a thread a core to decode for them. Ours includes checking and
hashing each file, and starts from an empty cache. It needs the `peers` extra.
"""

import functools
import io
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from torch import nn
from torchvision import transforms

from labelfleet.orchestrator.config.recipe import ImageFeatures
from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.features.images.backbones import Backbones, Images
from labelfleet.orchestrator.features.images.scan import check_images
from labelfleet.orchestrator.features.images.weights import Pretrained, load_pretrained
from labelfleet.orchestrator.features.workspace import Workspace

Work = Callable[[list[str]], object]
# Square, so that all sides give the network the same pixels.
SIDES = {"224 px": 224, "12 megapixels": 3464}
BATCH = 16
COLOURS = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
PREPARE = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor(), COLOURS])


def write_photos(folder: Path, side: int, count: int) -> list[str]:
    texture = np.random.default_rng(0).integers(256, size=(side // 8, side // 8, 3), dtype=np.uint8)
    Image.fromarray(texture).resize((side, side), Image.Resampling.BICUBIC).save(folder / "0.jpg")
    content = (folder / "0.jpg").read_bytes()
    for number in range(count):  # a different tail, or the copies would be computed once
        (folder / f"{number}.jpg").write_bytes(content + str(number).encode())
    return [str(folder / f"{number}.jpg") for number in range(count)]


def rate(work: Work, paths: list[str]) -> float:
    work(paths[:BATCH])
    start = time.perf_counter()
    work(paths)
    return len(paths) / (time.perf_counter() - start)


def torchvision_network(backbone: Pretrained) -> nn.Module:
    layers = torchvision.models.vgg16().features
    weights = backbone.weights.items()
    layers.load_state_dict({key.removeprefix("features."): torch.tensor(w) for key, w in weights})
    return nn.Sequential(layers, nn.AdaptiveAvgPool2d(1)).eval().requires_grad_(False)


def loop(network: Callable[[torch.Tensor], object], each: Callable = map) -> Work:
    def work(paths: list[str]) -> None:
        for start in range(0, len(paths), BATCH):
            batch = paths[start : start + BATCH]
            network(torch.stack(list(each(lambda p: PREPARE(Image.open(p).convert("RGB")), batch))))

    return work


def labelfleet(backbone: Pretrained, precision: str, engine: LocalEngine) -> Work:
    def work(paths: list[str]) -> object:
        with tempfile.TemporaryDirectory() as empty, Workspace(Resources(cache=empty)) as space:
            images = Images(paths, check_images(paths, space).digests)
            return Backbones([backbone], precision, space.cache).featurize(images, [0], engine)

    return work


def runtimes(network: nn.Module) -> dict[str, Work]:
    # Both would report their use to their makers.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None
    import onnxruntime
    import openvino

    file, example = io.BytesIO(), torch.zeros(BATCH, 3, 224, 224)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(network, (example,), file, input_names=["images"], dynamo=False)
    session, core = onnxruntime.InferenceSession(file.getvalue()), openvino.Core()
    compiled = core.compile_model(core.read_model(file.getvalue()), "CPU")
    threaded = functools.partial(loop, each=ThreadPoolExecutor(os.cpu_count()).map)
    return {
        "ONNX Runtime": threaded(lambda images: session.run(None, {"images": images.numpy()})),
        "OpenVINO": threaded(lambda images: compiled(images.numpy())),
    }


def main() -> None:
    backbone, engine = load_pretrained("vgg16.tv_in1k", ImageFeatures()), LocalEngine(0)
    network = torchvision_network(backbone)
    peers = {"plain loop": loop(network), **runtimes(network)}
    for case, side in SIDES.items():
        with tempfile.TemporaryDirectory() as folder:
            paths = write_photos(Path(folder), side, 128 * engine.cores)
            theirs = {name: rate(work, paths[: 4 * BATCH]) for name, work in peers.items()}
            print(f"{case}, images/s:", *(f"{name} {one:.1f};" for name, one in theirs.items()))
            for precision in ("auto", "int8"):
                own = rate(labelfleet(backbone, precision, engine), paths)
                ratios = (f"{own / one:.2f}x {name};" for name, one in theirs.items())
                print(f"  labelfleet, {precision}: {own:.1f};", *ratios, flush=True)


if __name__ == "__main__":
    main()
