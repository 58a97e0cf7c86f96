"""Fine-tuning on `fashion`: an epoch beside a plain PyTorch loop, and accuracy beside frozen.

LABELFLEET_DATA=DIR python benchmarks/finetune.py speed [--size N] [--rows N] [--threads N]
LABELFLEET_DATA=DIR python benchmarks/finetune.py accuracy [--size N] [--epochs N] [--seed N]
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from torch.nn import functional
from torchvision import transforms

from labelfleet import Run, finetune, train
from labelfleet.orchestrator.config.recipe import ImageFeatures
from labelfleet.orchestrator.data.alignment import align_targets
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.reading import read_dataset
from labelfleet.orchestrator.features.images.weights import load_pretrained
from labelfleet.workers.features import Features
from labelfleet.workers.finetuning.job import FinetuneJob, Schedule
from labelfleet.workers.finetuning.loop import Trainer
from labelfleet.workers.finetuning.process_group import ProcessGroup
from labelfleet.workers.targets import UNKNOWN, Targets

BACKBONE = "resnet18.a1_in1k"
BATCH = 32
TURNS = 3
RESAMPLES = 1000


def plain_epoch(
    paths: list[str], targets: Targets, valid: np.ndarray, size: int, learning: set[str]
) -> Callable[[], None]:
    """The usual loop: decode and augment each image when it is drawn, and train in float32."""
    model = timm.create_model(BACKBONE, pretrained=True, num_classes=targets.schema.n_outputs)
    for key, weight in model.named_parameters():
        weight.requires_grad_(f"body.{key}" in learning or key.startswith("fc."))
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad])
    resize = transforms.Resize((size, size))
    shift = transforms.RandomCrop(size, padding=size // 12, padding_mode="edge")
    colours = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    codes, widths = torch.tensor(targets.codes()).long(), targets.schema.widths.tolist()

    def loss(rows: np.ndarray, *steps: Any) -> torch.Tensor:
        prepare = transforms.Compose([*steps, transforms.ToTensor(), colours])
        images = torch.stack([prepare(Image.open(paths[row]).convert("RGB")) for row in rows])
        parts = zip(model(images).split(widths, 1), codes[rows].T, strict=True)
        return sum(functional.cross_entropy(z, truth, ignore_index=-1) for z, truth in parts)

    def epoch() -> None:
        model.train()
        for rows in np.random.permutation(np.flatnonzero(~valid)).reshape(-1, BATCH):
            optimizer.zero_grad()
            loss(rows, resize, shift).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            for rows in np.array_split(np.flatnonzero(valid), -(-valid.sum() // BATCH)):
                loss(rows, resize)

    return epoch


def speed(folder: Path, size: int, rows: int, threads: int) -> dict[str, Any]:
    """The best of a few epochs each, taken in turn. An epoch includes its validation."""
    torch.set_num_threads(threads)
    learned = rows // BATCH * BATCH
    data = read_dataset(folder / "train.csv", DataOptions()).take(np.arange(learned * 10 // 9))
    valid = np.arange(len(data)) >= learned
    start = load_pretrained(BACKBONE, ImageFeatures(size=size))
    images = [Path(path).read_bytes() for path in data.images]
    pictures = Features.of(np.fromiter(map(start.preprocessing.pixels, images), object))
    schedule = Schedule("auto", TURNS, BATCH, None, "shift", "bce", "auto", 0)
    backbone = (start.name, start.weights, start.preprocessing)
    job = FinetuneJob(*backbone, schedule, pictures, data.targets, valid, lambda scores: 0.0)
    trainer = Trainer(job, ProcessGroup(), "cpu")
    trainer.fit_head()
    epochs = {
        "labelfleet": lambda: trainer.epoch(lambda rows: None),
        "plain": plain_epoch(data.images, data.targets, valid, size, set(trainer.learning)),
    }
    # With one thread, its own clock leaves out the machine's other work.
    clock = time.process_time if threads == 1 else time.perf_counter
    seconds = dict.fromkeys(epochs, np.inf)
    for _ in range(TURNS):
        for name, epoch in epochs.items():
            before = clock()
            epoch()
            seconds[name] = min(seconds[name], round(clock() - before, 2))
    ratio = round(seconds["plain"] / seconds["labelfleet"], 2)
    return {"precision": str(trainer.network.precision), "seconds": seconds, "ratio": ratio}


def accuracy(folder: Path, size: int, epochs: int, seed: int) -> dict[str, Any]:
    """The test figures of the default `train` on the frozen backbone, and on the tuned one."""
    data, common = folder / "train.csv", {"engine": "local", "seed": seed}
    with tempfile.TemporaryDirectory() as scratch:
        tuned = f"{scratch}/backbone"
        summary = finetune(data, tuned, backbone=BACKBONE, size=size, epochs=epochs, **common)
        results = {"history": summary["history"], "best_epoch": summary["best_epoch"]}
        right = {}
        for name, backbone in {"frozen": BACKBONE, "tuned": tuned}.items():
            overrides = {"features.backbone": backbone, "features.size": size}
            run = train(data, f"{scratch}/{name}", overrides=overrides, **common)
            test = run.evaluate(folder / "test.csv")
            results[name] = {
                "reported_hamming_score": run.summary["metrics"]["hamming_score"],
                **{key: test.metrics[key] for key in ("hamming_score", "exact_match")},
                "targets": {target: one["accuracy"] for target, one in test.details.items()},
            }
            right[name] = share_right(run, folder / "test.csv")
    gains = right["tuned"] - right["frozen"]
    resampled = np.random.default_rng(0).choice(gains, (RESAMPLES, len(gains))).mean(1)
    return results | {"gain": gains.mean(), "interval": [*np.quantile(resampled, [0.025, 0.975])]}


def share_right(run: Run, test: Path) -> np.ndarray:
    """For each test row, the share of its known targets that the run gets right."""
    truth = align_targets(read_dataset(test, layout=run.layout).targets, run.fitted.schema)
    rows = zip(run.predict(test).labels, truth.codes(), strict=True)
    return np.array(
        [
            np.mean(
                [
                    answer == classes[code]
                    for answer, code, classes in zip(
                        answers, codes, truth.schema.classes, strict=True
                    )
                    if code != UNKNOWN
                ]
            )
            for answers, codes in rows
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "accuracy"])
    for flag, default in {"size": 224, "rows": 128, "threads": 1, "epochs": 8, "seed": 0}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    given = parser.parse_args()
    if "LABELFLEET_DATA" not in os.environ:
        print("Skipped: set LABELFLEET_DATA to the folder of the public data sets.")
        return
    folder = Path(os.environ["LABELFLEET_DATA"]) / "fashion"
    if given.what == "speed":
        print(json.dumps(speed(folder, given.size, given.rows, given.threads)))
    else:
        print(json.dumps(accuracy(folder, given.size, given.epochs, given.seed)))


if __name__ == "__main__":
    main()
