"""Images on a cluster: what a second node gains, and what the driver costs.

    python -m benchmarks.scale_out nodes     # whole `train` and `predict`, on one node and on two
    python -m benchmarks.scale_out driver    # the driver's bytes, CPU time and memory
    python -m benchmarks.scale_out peer      # `predict` beside Ray Data and torchvision

Nodes are real Ray nodes of one CPU on this machine, and the head has none. Every command is a
process of its own with an empty cache. It reads /proc, so it needs Linux.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

from benchmarks.scale import generate
from tests.cluster.clusters import local_cluster

LABELS = 200
# At 64 px, 2,000 images are enough shards for Ray Data, so that both sizes pay for its import.
QUICK = ["--recipe", "fast", "--set", "features.size=64", "--set", "head.landmarks=256"]
MEASURED = """
import atexit, json, resource, sys, psutil
from labelfleet.jobs.cli import main

def report():
    own = psutil.Process()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    figures = {"bytes": own.io_counters().read_chars, "cpu": sum(own.cpu_times()[:2]), "peak": peak}
    print(json.dumps(figures))

atexit.register(report)
main()
"""
PLAIN = """
import sys, numpy as np, ray, torch, torchvision
from torchvision import transforms

LABELS = int(sys.argv[4])

class Model:
    def __init__(self):
        self.network = torchvision.models.vgg16().features.eval()
        self.head = torch.nn.Linear(512, LABELS)

    def __call__(self, batch):
        with torch.inference_mode():
            maps = self.network(torch.from_numpy(batch["image"]))
            return {"path": batch["path"], "scores": self.head(maps.mean((2, 3))).sigmoid().numpy()}

colours = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
prepare = transforms.Compose([transforms.ToTensor(), colours])
ray.init(sys.argv[1])
ray.data.read_images(sys.argv[2], size=(224, 224), mode="RGB", include_paths=True).map(
    lambda row: {"path": row["path"], "image": prepare(row["image"]).numpy()}, num_cpus=0.01
).map_batches(
    Model, batch_size=16, compute=ray.data.ActorPoolStrategy(size=2), num_cpus=0
).write_parquet(sys.argv[3])
"""


def write_photos(folder: Path, count: int, side: int) -> Path:
    """Smooth random JPEGs with long-tailed tags, and their label file."""
    (folder / "images").mkdir(parents=True)
    looks, tags = generate(count, LABELS, 8 * 8 * 3)
    random, lines = np.random.default_rng(0), ["image,labels"]
    for row, look in enumerate(looks):
        coarse = Image.fromarray((128 + 40 * look).clip(0, 255).astype(np.uint8).reshape(8, 8, 3))
        pixels = np.asarray(coarse.resize((side, side), Image.Resampling.BICUBIC)) // 8 * 7
        grain = random.integers(32, size=(side, side, 1), dtype=np.uint8)
        Image.fromarray(pixels + grain).save(folder / f"images/{row}.jpg", quality=90)
        own = tags.indices[tags.indptr[row] : tags.indptr[row + 1]]
        lines.append(f"images/{row}.jpg,{';'.join(f'C{label}' for label in own)}")
    (folder / "train.csv").write_text("\n".join(lines))
    return folder / "train.csv"


def run(cluster: Any, *arguments: Any) -> dict[str, float]:
    """One command: its seconds, and the bytes read, core-seconds and peak memory of its driver."""
    with tempfile.TemporaryDirectory() as cache:
        places = ["--address", cluster.address, "--cache", cache]
        start = time.monotonic()
        output = subprocess.check_output([sys.executable, "-c", MEASURED, *arguments, *places])
        return {"seconds": time.monotonic() - start} | json.loads(output.splitlines()[-1])


def train_and_predict(cluster: Any, data: Path, *flags: str) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as out:
        return {
            "train": run(cluster, "train", data, "--out", f"{out}/run", *flags),
            "predict": run(cluster, "predict", f"{out}/run", data, "--out", f"{out}/tags.csv"),
        }


def nodes(cluster: Any, folder: Path, count: int) -> dict[str, Any]:
    data, found = write_photos(folder, count or 4000, 224), []
    for _ in range(2):
        cluster.add_node(object_store_memory=2**30)
        found.append(train_and_predict(cluster, data))
    seconds = {name: [one[name]["seconds"] for one in found] for name in found[0]}
    return {name: {"seconds": own, "ratio": own[0] / own[1]} for name, own in seconds.items()}


def driver(cluster: Any, folder: Path, count: int) -> dict[str, Any]:
    """What ten times the images add. A small backbone leaves the driver's part as it is."""
    cluster.add_node(object_store_memory=2**30)
    cluster.add_node(object_store_memory=2**30)
    counts = [(count or 20_000) // 10, count or 20_000]
    files = [write_photos(folder / str(n), n, 224) for n in counts]
    small, large = (train_and_predict(cluster, data, *QUICK) for data in files)
    sizes = [sum(f.stat().st_size for f in (data.parent / "images").iterdir()) for data in files]
    more = counts[1] - counts[0]
    return {
        name: {
            "share of the bytes": (large[name]["bytes"] - own["bytes"]) / (sizes[1] - sizes[0]),
            "core-ms an image": 1000 * (large[name]["cpu"] - own["cpu"]) / more,
            "peak MB": [own["peak"] / 1e6, large[name]["peak"] / 1e6],
        }
        for name, own in small.items()
    }


def peer(cluster: Any, folder: Path, count: int) -> dict[str, Any]:
    """The peer's actors reserve no CPU, or its readers would find none. Its weights are random."""
    for _ in range(psutil.cpu_count()):
        cluster.add_node(object_store_memory=2**30)
    data = write_photos(folder / "new", count or 600, 224)
    run(cluster, "train", write_photos(folder / "old", 40, 224), "--out", folder / "run")
    images = data.parent / "images"
    ours = run(cluster, "predict", folder / "run", images, "--out", folder / "a.csv")["seconds"]
    start = time.monotonic()
    plain = [sys.executable, "-c", PLAIN, cluster.address, images, folder / "plain", str(LABELS)]
    subprocess.run(plain, check=True, stdout=sys.stderr)
    theirs = time.monotonic() - start
    return {"labelfleet": ours, "Ray Data and torchvision": theirs, "ratio": theirs / ours}


def main() -> None:
    parts = {part.__name__: part for part in (nodes, driver, peer)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("--images", type=int, default=0)
    options = parser.parse_args()
    with local_cluster(2**30) as cluster, tempfile.TemporaryDirectory() as folder:
        print(json.dumps(parts[options.part](cluster, Path(folder), options.images), indent=1))


if __name__ == "__main__":
    main()
