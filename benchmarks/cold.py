"""Corel5k from files to a model, with an empty cache: the `train` command beside fastai.

python -m benchmarks.cold [default default-on-ray fast fastai]

Times include each side's imports. fastai takes half an hour on two cores, and needs the `peers`
extra. It learns from nine tenths of the rows, and the rest choose its threshold.
"""

import argparse
import subprocess
import sys
import tempfile
import time

import numpy as np

from benchmarks.public_data import data_file
from labelfleet import load
from labelfleet.orchestrator.data.alignment import align_targets
from labelfleet.orchestrator.data.reading import read_dataset
from labelfleet.orchestrator.scoring.counts import DECISION_METRICS, Counts
from labelfleet.workers.targets import Targets

FLAGS = {
    "default": ["--engine", "local"],
    "default-on-ray": ["--engine", "ray"],
    "fast": ["--recipe", "fast"],
}


def labelfleet(flags: list[str]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        out, cache = f"{folder}/run", f"{folder}/cache"
        command = ["-m", "labelfleet", "train", data_file("corel5k", "train"), "--out", out]
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, *command, "--cache", cache, *flags], check=True, capture_output=True
        )
        seconds = time.perf_counter() - start
        test = load(out).evaluate(data_file("corel5k", "test"))
    return seconds, test.metrics["samples_f1"]


def fastai() -> tuple[float, float]:
    start = time.perf_counter()
    import torch
    from fastai.vision import all as vision

    known = read_dataset(data_file("corel5k", "train"))
    names, tags = known.targets.schema.names, known.targets.positives.toarray().astype(np.float32)
    rows = {path: row for row, path in enumerate(known.images)}
    vision.set_seed(0)
    loaders = vision.DataBlock(
        blocks=(vision.ImageBlock, vision.MultiCategoryBlock(encoded=True, vocab=names)),
        get_y=lambda path: tags[rows[path]],
        splitter=vision.RandomSplitter(0.1, seed=0),
        item_tfms=vision.Resize((128, 192), method="squish"),
    ).dataloaders(known.images)
    learner = vision.vision_learner(loaders, "resnet18.a1_in1k")
    learner.model.to(memory_format=torch.channels_last)
    with learner.no_bar():
        learner.fine_tune(8, 2e-2)
        seconds = time.perf_counter() - start
        new = read_dataset(data_file("corel5k", "test"), layout=known.layout)
        held = learner.get_preds()[0].numpy()
        scores = learner.get_preds(dl=loaders.test_dl(new.images))[0].numpy()

    def f1(decisions: np.ndarray, truth: Targets) -> float:
        return float(DECISION_METRICS["samples_f1"](Counts.of(decisions, truth)))

    held_truth = known.targets.take(np.array([rows[path] for path in loaders.valid.items]))
    threshold = max(np.arange(0.05, 0.6, 0.025), key=lambda one: f1(held > one, held_truth))
    truth = align_targets(new.targets, known.targets.schema)
    return seconds, f1(scores > threshold, truth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sides", nargs="*", default=[*FLAGS, "fastai"])
    times = {}
    for side in parser.parse_args().sides:
        times[side], f1 = fastai() if side == "fastai" else labelfleet(FLAGS[side])
        print(f"{side}: {times[side]:.0f} s, test samples_f1 {f1:.4f}", flush=True)
    if peer := times.pop("fastai", None):
        print(*(f"{side} {peer / seconds:.1f}x fastai;" for side, seconds in times.items()))


if __name__ == "__main__":
    main()
