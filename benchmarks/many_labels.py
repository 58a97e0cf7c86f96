"""The linear head on many labels, beside napkinXC.

python -m benchmarks.many_labels files      # ROCO: whole commands, from files
python -m benchmarks.many_labels generated  # --rows 500000 --labels 100000 [--only ours|napkinxc]
python -m benchmarks.many_labels run        # `train` and `predict` on generated rows, from files
python -m benchmarks.many_labels nodes      # one node of one core against two

It needs the `peers` extra.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import labelfleet
from benchmarks import table_nodes, tables
from benchmarks.generated import documents

TEST_ROWS = 10_000
NAPKINXC = """
import sys
from napkinxc.models import PLT
model = PLT(sys.argv[1], seed=0)
model.fit_on_file(sys.argv[2])
model.predict_for_file(sys.argv[3], top_k=5)
"""


@contextmanager
def timed(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{name}: {seconds:.2f} s, peak so far {peak / 2**20:.1f} GB", flush=True)


def python(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def megabytes(path: Path) -> str:
    return f"{sum(file.stat().st_size for file in (path, *path.rglob('*'))) / 1e6:.1f} MB"


def files(options: argparse.Namespace, folder: Path) -> None:
    x, y, x_test, truth = tables.load("roco")
    train = tables.write_file(str(folder / "train.txt"), x, y)
    test = tables.write_file(str(folder / "test.txt"), x_test, truth)
    run = folder / "run"
    for turn in range(3):  # the first may have to compile
        with timed("train"):
            python("-m", "labelfleet", "train", train, "--out", run, "--overwrite")
        with timed("predict"):
            python("-m", "labelfleet", "predict", run, test, "--out", folder / f"{turn}.csv")
        with timed("napkinXC"):
            python("-c", NAPKINXC, folder / "napkinxc", train, test)
    metrics = json.loads(python("-m", "labelfleet", "evaluate", run, test, "--json"))
    print({name: metrics[name] for name in ("samples_f1", "p_at_1", "p_at_5")}, megabytes(run))


def generated(options: argparse.Namespace, folder: Path) -> None:
    x, y = documents(options.rows + TEST_ROWS, options.labels, options.width, options.tags)
    new, truth, x, y = x[-TEST_ROWS:], y[-TEST_ROWS:], x[:-TEST_ROWS], y[:-TEST_ROWS]
    for method in (tables.ours, tables.napkinxc):
        if options.only in (None, method.__name__):
            with timed(method.__name__):
                best = method(x, y, new)
            print(tables.precisions(truth, best), flush=True)


def run(options: argparse.Namespace, folder: Path) -> None:
    x, y = documents(options.rows + TEST_ROWS, options.labels, options.width, options.tags)
    print(f"{(y[:-TEST_ROWS].sum(0) > 0).sum():,} labels occur.", flush=True)
    train = tables.write_file(str(folder / "train.txt"), x[:-TEST_ROWS], y[:-TEST_ROWS])
    test = tables.write_file(str(folder / "test.txt"), x[-TEST_ROWS:], y[-TEST_ROWS:])
    del x, y
    with timed("train"):
        labelfleet.train(train, folder / "run", engine="local")
    print("run", megabytes(folder / "run"), "report", megabytes(folder / "run" / "report.html"))
    with timed("load"):
        model = labelfleet.load(folder / "run")
    with timed(f"predict {TEST_ROWS:,} rows"):
        model.predict(test)
    print(model.evaluate(test))


def nodes(options: argparse.Namespace, folder: Path) -> None:
    x, y = documents(options.rows, options.labels, options.width, options.tags)
    table_nodes.compare(Path(tables.write_file(str(folder / "train.txt"), x, y)), [1, 2])


def main() -> None:
    cases = {case.__name__: case for case in (files, generated, run, nodes)}
    parser = argparse.ArgumentParser()
    parser.add_argument("case", choices=cases)
    for name, default in (("rows", 500_000), ("labels", 100_000), ("width", 200_000), ("tags", 4)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--only", choices=("ours", "napkinxc"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cases[options.case](options, Path(folder))


if __name__ == "__main__":
    main()
