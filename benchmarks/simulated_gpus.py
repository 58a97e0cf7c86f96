"""A simulation: images through 1 and 16 declared GPUs, whose backbone only sleeps.

python -m benchmarks.simulated_gpus

The nodes, the Ray Data pipeline, the decoding and the cache are real. The pictures are tiny, since
this machine's cores must decode for all the GPUs. They also start all the actors in turn,
so the rate is measured from the moment when the last actor begins.
"""

import json
import os
import tempfile
import threading
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

from labelfleet.orchestrator.features.images.shards import Shard

GPU_SECONDS_AN_IMAGE = 0.013  # VGG16 at the paper's 800 px, on a GPU that sustains 30 TFLOP/s
BATCH, BATCHES_A_GPU, NODES, GPUS_A_NODE = 64, 40, 4, 4
_gpu = threading.Lock()


def sleeping_backbone(*arguments: Any, device: str) -> Any:
    _, _, [folder], *_, (digests, _) = arguments
    with _gpu:
        start = time.time()
        time.sleep(GPU_SECONDS_AN_IMAGE * len(digests))
        with open(Path(folder).parents[1] / "times", "a") as log:
            print(os.getpid(), start, time.time(), file=log)
    return digests, [Shard(digests, np.zeros((len(digests), 1472), "f2"), (1472,)).write(folder)]


def measure(paths: list[str]) -> dict[str, float]:
    from labelfleet.orchestrator.data.dataset import Images
    from labelfleet.orchestrator.engines.resources import Resources
    from labelfleet.orchestrator.features.images import backbones
    from labelfleet.orchestrator.features.images.scan import check_images
    from labelfleet.orchestrator.features.images.weights import Pretrained
    from labelfleet.orchestrator.features.workspace import Workspace
    from labelfleet.workers.vision.preprocessing import Preprocessing

    stand_in = Pretrained(
        "asleep", Preprocessing(32, "shrink", 16, "bilinear", (), ()), "", {}, False
    )
    with (
        tempfile.TemporaryDirectory() as cache,
        Workspace(Resources(cache=cache)) as workspace,
        mock.patch.object(backbones, "compute_shards", sleeping_backbone),
        mock.patch.dict(backbones.SHARD_PIXELS, cuda=BATCH * 32**2),
    ):
        images, start = Images(paths, check_images(paths, workspace).digests), time.time()
        model = backbones.Backbones([stand_in], "float16", workspace.cache)
        model.compute(images, [0], workspace.engine())
        end = time.time()
        actor, began, _ = np.loadtxt(Path(cache, "times")).T
    all_up = max(began[actor == one].min() for one in set(actor))
    return {
        "actors": len(set(actor)),
        "images a second": BATCH * int(np.sum(began >= all_up)) / (end - all_up),
        "seconds until all actors work": all_up - start,
        "seconds in all": end - start,
    }


def main() -> None:
    from benchmarks import simulated_gpus  # under this name, workers can import it
    from labelfleet.orchestrator.engines.ray_tasks import SIMULATED_GPUS
    from tests.cluster.clusters import local_cluster

    os.environ[SIMULATED_GPUS] = "1"
    gpus, random = NODES * GPUS_A_NODE, np.random.default_rng(0)
    with local_cluster() as cluster, tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{number}.bmp" for number in range(gpus * BATCHES_A_GPU * BATCH)]
        for path in paths:
            Image.fromarray(random.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(path)
        first = cluster.add_node(num_gpus=1)
        one = simulated_gpus.measure(paths[: BATCHES_A_GPU * BATCH // 2])
        cluster.remove_node(first)
        for _ in range(NODES):
            cluster.add_node(num_gpus=GPUS_A_NODE)
        many = simulated_gpus.measure(paths)
    share = many["images a second"] / one["images a second"] / gpus
    print(json.dumps({"1 GPU": one, f"{gpus} GPUs": many, "share of linear": share}, indent=1))


if __name__ == "__main__":
    main()
