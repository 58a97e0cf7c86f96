"""VGG16 features, from JPEG files to arrays, beside a plain float32 torchvision loop.

python -m benchmarks.features

Both sides use every core, the same weights and 224 px, and are warmed up first. Ours includes
checking and hashing each file, and has no cache.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from torchvision import transforms

from orchestrator.config.recipe import ImageFeatures
from orchestrator.engines.local import LocalEngine
from orchestrator.features.featurizer import VECTORS, Featurizer, Images
from orchestrator.features.image_check import check_images

# Square, so that both sides give the network the same pixels. Side, images for us, for the loop.
CASES = {"224 px": (224, 128, 48), "12 megapixels": (3464, 128, 24)}


def write_photos(folder: Path, side: int, count: int) -> list[str]:
    texture = np.random.default_rng(0).integers(256, size=(side // 8, side // 8, 3), dtype=np.uint8)
    Image.fromarray(texture).resize((side, side), Image.Resampling.BICUBIC).save(folder / "0.jpg")
    content = (folder / "0.jpg").read_bytes()
    for number in range(count):  # a different tail, or the copies would be computed once
        (folder / f"{number}.jpg").write_bytes(content + str(number).encode())
    return [str(folder / f"{number}.jpg") for number in range(count)]


def rate(work: Callable[[list[str]], object], paths: list[str]) -> float:
    work(paths[:2])
    start = time.perf_counter()
    work(paths)
    return len(paths) / (time.perf_counter() - start)


def main() -> None:
    featurizer, engine = Featurizer.load(ImageFeatures(), None), LocalEngine()
    layers = torchvision.models.vgg16().features.eval()
    weights = featurizer.backbones[0].weights.items()
    layers.load_state_dict({key.removeprefix("features."): torch.tensor(w) for key, w in weights})
    layers.to(engine.device)
    colours = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    prepare = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor(), colours])

    @torch.no_grad()
    def plain(paths: list[str]) -> None:
        for start in range(0, len(paths), 16):
            batch = [prepare(Image.open(path).convert("RGB")) for path in paths[start : start + 16]]
            layers(torch.stack(batch).to(engine.device)).mean((2, 3)).cpu()

    def ours(paths: list[str]) -> None:
        featurizer.featurize(Images(paths, check_images(paths).digests), [VECTORS], engine)

    for name, (side, count, fewer) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            paths = write_photos(Path(folder), side, count)
            theirs, own = rate(plain, paths[:fewer]), rate(ours, paths)
        print(f"{name}: plain {theirs:.1f}, labelfleet {own:.1f} images/s: {own / theirs:.2f}x")


if __name__ == "__main__":
    main()
