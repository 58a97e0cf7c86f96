"""Core-milliseconds for one image in each stage, which the estimates of docs/cluster.md rest on.

python -m benchmarks.rates
"""

import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.scale import LABELS, generate
from labelfleet.orchestrator.config.loading import load_recipe
from labelfleet.orchestrator.features.images.scan import scan_images
from labelfleet.orchestrator.features.images.weights import load_pretrained
from labelfleet.orchestrator.scoring.decisions import Rule
from labelfleet.workers.features import Features
from labelfleet.workers.heads.neural import NeuralHead
from labelfleet.workers.runtime import run_task
from labelfleet.workers.targets import Targets
from labelfleet.workers.units import Split, TrainingData, Unit, fit_units
from labelfleet.workers.vision.extraction import Extractor, extract

ROWS, CLUSTER_LABELS = 512, LABELS // 50
RANDOM = np.random.default_rng(0)


def cost(work: Callable[[], object], items: int) -> float:
    work()  # the first call builds and allocates
    start = time.process_time()
    work()
    return round(1000 * (time.process_time() - start) / items, 3)


def featurizing(recipe_name: str, files: list[Path]) -> float:
    recipe = load_recipe(recipe_name, {})
    vgg = load_pretrained("vgg16", recipe.features)
    extractor = Extractor(vgg.name, vgg.digest, vgg.preprocessing, "float32")
    pictures = [vgg.preprocessing.pixels(file.read_bytes()) for file in files]
    task = (extractor, vgg.weights, pictures, [recipe.channel_block])
    return cost(partial(run_task, extract, 1, "cpu", *task), len(files))


def papers_head(pack: int) -> float:
    """For one cluster and one epoch."""
    maps = Features.of(RANDOM.random((ROWS, 25, 25, 64), np.float32).astype(np.float16))
    tags = generate(ROWS, pack * CLUSTER_LABELS, 1)[1]
    targets = Targets.from_tags(list(map(str, range(tags.shape[1]))), tags)
    data, head = (
        TrainingData(maps, targets, Split.without_validation(ROWS)),
        NeuralHead("conv", epochs=1),
    )
    units = [Unit(i, own, i) for i, own in enumerate(np.split(np.arange(tags.shape[1]), pack))]
    task = (head, units, data, head.prepare(data, 0, "cpu"))
    return cost(partial(run_task, fit_units, 1, "cpu", *task), ROWS * pack)


def deciding() -> float:
    schema = Targets.from_tags(list(map(str, range(LABELS))), (1, LABELS)).schema
    scores, rule = RANDOM.random((ROWS, LABELS), np.float32), Rule(0.9997, relative=0.5)
    return cost(lambda: np.nonzero(rule.decide(scores, schema)), ROWS)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{number}.jpg") for number in range(8)]
        for file in files:
            coarse = Image.fromarray(RANDOM.integers(256, size=(100, 100, 3), dtype=np.uint8))
            coarse.resize((800, 800), Image.Resampling.BICUBIC).save(file)
        rates = {
            "check": cost(lambda: scan_images(list(map(str, files)), device="cpu"), len(files)),
            "features, default": featurizing("default", files),
            "features, paper": featurizing("paper", files[:1]),
            "paper's head": papers_head(1),
            "paper's head, packs of 5": papers_head(5),
            "decide": deciding(),
        }
        print(json.dumps({"file bytes": files[0].stat().st_size, "core ms": rates}, indent=1))


if __name__ == "__main__":
    main()
