"""Each command and estimator on generated data, at a usual size and at ten times that.

python -m benchmarks.growth [table images estimators]

Commands are whole processes. Loading and the estimators are timed in a warm one.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

import labelfleet
from labelfleet.orchestrator.workflows.demo_pictures import draw_pictures

Timings = Iterator[tuple[str, float]]
ESTIMATORS = (
    "LabelClusterClassifier",
    "BinaryRelevance",
    "LabelPowerset",
    "SuperClassClassifier",
    "ClassifierChainEnsemble",
)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def generate(rows: int, labels: int) -> tuple[np.ndarray, np.ndarray]:
    """100 features, and ever rarer labels, which depend on 12 hidden causes."""
    random = np.random.default_rng(7)
    mixing, meaning = random.normal(size=(12, 100)), random.normal(size=(12, labels))
    causes = random.normal(size=(rows, 12))
    evidence = np.tanh(causes) @ meaning + random.normal(size=(rows, labels))
    x = causes @ mixing + 2 * random.normal(size=(rows, 100))
    return x.round(3), evidence > 2 + np.log1p(np.arange(labels))


def commands(data: Path, *sweeping: str) -> Timings:
    run, cache = data.parent / "run", ("--cache", data.parent / "cache")
    lines = {
        "inspect": [data],
        "train": [data, "--out", run, *cache],
        "evaluate": [run, data, *cache],
        "predict": [run, data, "--out", data.parent / "predictions.csv", *cache],
        "cv": [data, "--folds", "3", *cache],
        "sweep": [data, "--out", data.parent / "sweep", *cache, *sweeping],
    }
    for name, line in lines.items():
        whole = [sys.executable, "-m", "labelfleet", name, *line]
        yield name, seconds(partial(subprocess.run, whole, check=True, capture_output=True))
    labelfleet.load(run)
    yield "load", seconds(partial(labelfleet.load, run))


def table(folder: Path, rows: int) -> Timings:
    x, y = generate(rows, 200)
    tags = [";".join(f"tag{label}" for label in np.flatnonzero(row)) for row in y]
    columns = {f"x{index}": column for index, column in enumerate(x.T)}
    csv.write_csv(pa.table({"labels": tags, **columns}), folder / "table.csv")
    yield from commands(folder / "table.csv")


def images(folder: Path, rows: int) -> Timings:
    draw_pictures(folder / "images.csv", rows, test=False)
    yield from commands(folder / "images.csv", "--trials", "4")


def estimators(folder: Path, rows: int) -> Timings:
    for name in ESTIMATORS:
        x, y = generate(rows, 6 if name == "LabelPowerset" else 50)
        model = getattr(labelfleet, name)(random_state=0).fit(x[:200], y[:200])
        yield f"{name}.fit", seconds(partial(model.fit, x, y.astype(int)))
        yield f"{name}.predict", seconds(partial(model.predict, x))


CASES = {"table": (table, 3000), "images": (images, 400), "estimators": (estimators, 5000)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    for case in parser.parse_args().cases:
        measure, rows = CASES[case]
        with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
            usual, large = dict(measure(Path(one), rows)), dict(measure(Path(other), 10 * rows))
        print(f"| {case} | {rows:,} rows | {10 * rows:,} rows | Growth |")
        for name, time_taken in usual.items():
            growth = large[name] / time_taken
            print(f"| `{name}` | {time_taken:.2f} s | {large[name]:.2f} s | {growth:.1f} |")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
