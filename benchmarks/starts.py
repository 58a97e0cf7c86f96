"""Short commands as whole processes: `--help`, and `predict` on one image beside its imports.

python -m benchmarks.starts

Each time is the median of five runs, and each `predict` has an empty cache.
"""

import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.features import write_photos
from benchmarks.growth import seconds
from labelfleet import train
from labelfleet.orchestrator.workflows.demo_pictures import draw_pictures


def typical(*arguments: str) -> float:
    times = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as cache:
            line = [sys.executable, *(one.format(cache=cache) for one in arguments)]
            times.append(seconds(partial(subprocess.run, line, check=True, capture_output=True)))
    return statistics.median(times)


def main() -> None:
    print(f"--help: {typical('-m', 'labelfleet', '--help'):.2f} s")
    print(f"importing torch and timm: {typical('-c', 'import torch, timm'):.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        [photo] = write_photos(Path(folder), 640, 1)
        draw_pictures(data := Path(folder) / "train.csv", 200, test=False)
        for precision in ("auto", "int8"):
            out = f"{folder}/{precision}"
            train(data, out, overrides={"features.precision": precision})
            taken = typical("-m", "labelfleet", "predict", out, photo, "--cache", "{cache}")
            print(f"predict on one image, {precision}: {taken:.2f} s")


if __name__ == "__main__":
    main()
