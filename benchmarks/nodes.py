"""Neural heads on one and on two one-CPU nodes, and with their clusters packed.

python -m benchmarks.nodes
"""

import json
import time
from typing import Any

import numpy as np

from benchmarks.scale import generate
from labelfleet.orchestrator.config.loading import load_recipe
from labelfleet.orchestrator.engines.on_ray import RayEngine
from labelfleet.orchestrator.pipeline.fitting import fit_model
from labelfleet.workers.features import Features
from labelfleet.workers.targets import Targets
from tests.cluster.clusters import local_cluster
from tests.pipeline.made_up import sharded

ROWS, LABELS, WIDTH, CLUSTERS, EPOCHS = 6000, 1000, 1500, 12, 4
MAP_ROWS = 1000


def seconds(features: Features, targets: Targets, settings: dict[str, Any]) -> float:
    fixed = {"head.epochs": EPOCHS, "head.patience": EPOCHS, "clusters.count": CLUSTERS}
    recipe = load_recipe("default", {"method": "clusters", "head.kind": "dense"} | fixed | settings)
    start = time.perf_counter()
    fit_model(features, targets, recipe, RayEngine())
    return round(time.perf_counter() - start, 1)


def main() -> None:
    vectors, tags = generate(ROWS, LABELS, WIDTH)
    targets = Targets.from_tags([f"C{label}" for label in range(LABELS)], tags)
    dense = (sharded(vectors.astype(np.float16)), targets)
    # As the paper's head reads them: VGG16's last maps at 800 pixels, in blocks of 8 channels.
    maps = np.random.default_rng(0).random((MAP_ROWS, 25, 25, 64), np.float32).astype(np.float16)
    conv = (sharded(maps), targets.take(slice(MAP_ROWS)))
    once = {"head.kind": "conv", "head.epochs": 1, "validation.refit": False}
    warm_up = {"head.epochs": 1, "clusters.count": 4}  # a node's first task imports torch
    found = {}
    with local_cluster() as cluster:
        cluster.add_node()
        seconds(*dense, warm_up)
        found["dense, one node"] = seconds(*dense, {})
        found["conv, one node"] = seconds(*conv, once)
        found["conv, one node, packed"] = seconds(*conv, once | {"clusters.pack": CLUSTERS})
        cluster.add_node()
        seconds(*dense, warm_up | {"clusters.count": CLUSTERS})
        found["dense, two nodes"] = seconds(*dense, {})
    speedup = round(found["dense, one node"] / found["dense, two nodes"], 2)
    print(json.dumps({"seconds": found, "two nodes over one": speedup}, indent=1))


if __name__ == "__main__":
    main()
