"""Each built-in backbone, from JPEG files to arrays, beside torch, ONNX Runtime and OpenVINO.

python -m benchmarks.features [BACKBONE...] [--large]

All sides use every core, the same weights and 224 px, and are warmed up first. The two runtimes
have their default settings, and a thread a core to decode for them. Ours includes checking and
hashing each file, and starts from an empty cache.
"""

import argparse
import functools
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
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
from labelfleet.workers.vision.backbones import is_vgg, load_network
from labelfleet.workers.vision.tracing import to_onnx

Work = Callable[[list[str]], object]
# Square, so that all sides give the network the same pixels.
SMALL, LARGE = 224, 3464  # 12 megapixels
# Images a core, which take a few seconds.
BACKBONES = {
    "vgg16.tv_in1k": 128,
    "resnet18.a1_in1k": 512,
    "vit_small_patch14_dinov2.lvd142m": 128,
    "google/siglip2-base-patch16-224": 64,
}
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
    work(paths[: getattr(work, "warm_up", BATCH)])
    start = time.perf_counter()
    work(paths)
    return len(paths) / (time.perf_counter() - start)


class Plain(nn.Module):
    def __init__(self, backbone: Pretrained) -> None:
        super().__init__()
        self.model, self.is_vgg = (
            load_network(backbone.name, backbone.weights),
            is_vgg(backbone.name),
        )
        self.model.to(memory_format=torch.contiguous_format)
        if hasattr(self.model, "set_input_size"):  # so that positions are not resampled each time
            self.model.set_input_size(224)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if self.is_vgg:
            return self.model.features(images).mean((2, 3))
        return (
            self.model.depths(images)[0][0] if hasattr(self.model, "depths") else self.model(images)
        )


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

    work.warm_up = 65 * engine.cores  # each core must have a shard, to compile its stream
    return work


def runtimes(network: nn.Module) -> dict[str, Work]:
    # Both would report their use to their makers.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None
    import onnxruntime
    import openvino

    graph = to_onnx(network, torch.zeros(BATCH, 3, 224, 224), [], None).SerializeToString()
    session, core = onnxruntime.InferenceSession(graph), openvino.Core()
    compiled = core.compile_model(core.read_model(graph), "CPU")
    threaded = functools.partial(loop, each=ThreadPoolExecutor(os.cpu_count()).map)
    return {
        "ONNX Runtime": threaded(lambda images: session.run(None, {"images": images.numpy()})),
        "OpenVINO": threaded(lambda images: compiled(images.numpy())),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("backbones", nargs="*", default=list(BACKBONES))
    parser.add_argument("--large", action="store_true", help="photos of 12 megapixels")
    options, engine = parser.parse_args(), LocalEngine(0)
    for name in options.backbones:
        backbone, count = load_pretrained(name, ImageFeatures(size=224)), BACKBONES.get(name, 128)
        network = Plain(backbone).eval()
        peers = {"plain loop": loop(network), **runtimes(network)}
        with tempfile.TemporaryDirectory() as folder:
            paths = write_photos(
                Path(folder), LARGE if options.large else SMALL, count * engine.cores
            )
            theirs = {peer: rate(work, paths[: count // 2]) for peer, work in peers.items()}
            own = rate(labelfleet(backbone, "auto", engine), paths)
        ratios = (f"{peer} {one:.1f} ({own / one:.2f}x);" for peer, one in theirs.items())
        print(f"{name}, images/s: labelfleet {own:.1f};", *ratios, flush=True)


if __name__ == "__main__":
    main()
