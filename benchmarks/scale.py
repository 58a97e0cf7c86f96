"""`labelfleet train` at ImageCLEF 2017's size, on generated features: time, memory and F1.

python -m benchmarks.scale [--rows 16461 164614] [-- FLAGS OF TRAIN]

It reads /proc, so it needs Linux.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from pyarrow import parquet
from scipy import sparse

ROWS, LABELS, WIDTH = 164_614, 20_812, 1_500
TOPICS, LABELS_A_TOPIC = 4_000, 8
NOISE = 1.0


def long_tail(size: int) -> np.ndarray:
    weights = 1 / np.arange(3, size + 3)
    return weights / weights.sum()


def generate(rows: int, labels: int, width: int) -> tuple[np.ndarray, sparse.csr_array]:
    """A row shows one or two topics, in noise. It has half of their labels, and a stray one."""
    random = np.random.default_rng(0)
    looks = random.standard_normal((TOPICS, width), np.float32)
    own_labels = random.choice(labels, (TOPICS, LABELS_A_TOPIC), p=long_tail(labels))
    topics = random.choice(TOPICS, (rows, 2), p=long_tail(TOPICS))
    shown = np.stack([np.ones(rows, bool), random.random(rows) < 0.3], axis=1)
    features = NOISE * random.standard_normal((rows, width), np.float32)
    for turn in range(2):
        features[shown[:, turn]] += 0.3 * looks[topics[shown[:, turn], turn]]
    given = shown[:, :, None] & (random.random((rows, 2, LABELS_A_TOPIC)) < 0.5)
    strays = np.arange(max(rows, labels))  # so that every label occurs
    owners = np.concatenate([np.nonzero(given)[0], strays % rows])
    tags = np.concatenate([own_labels[topics][given], strays % labels])
    return features, sparse.csr_array((np.ones(len(tags), bool), (owners, tags)), (rows, labels))


def generated_table(rows: int, labels: int = LABELS, width: int = WIDTH) -> pa.Table:
    features, tags = generate(rows, labels, width)
    names = pa.array([f"C{label:05}" for label in range(labels)]).take(tags.indices)
    columns = {f"x{index}": column for index, column in enumerate(features.T)}
    return pa.table({"labels": pa.ListArray.from_arrays(tags.indptr, names), **columns})


def write_table(path: Path, rows: int) -> None:
    parquet.write_table(generated_table(rows), path, compression="none", use_dictionary=False)


def memory_in_use(root: psutil.Process, core_seconds: dict[int, float]) -> int:
    """The processes' proportional set sizes, with all shared memory counted whole instead.

    It also notes each process's time on a core so far.
    """
    total = psutil.virtual_memory().shared  # which holds Ray's object store
    with suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with suppress(OSError, KeyError, psutil.Error):
                core_seconds[process.pid] = sum(process.cpu_times()[:2])
                lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
                sizes = dict(line.split()[:2] for line in lines)
                total += 1024 * (int(sizes["Pss:"]) - int(sizes["Pss_Shmem:"]))
    return total


def measure(rows: int, flags: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "train.parquet")
        write_table(table, rows)
        command = [
            sys.executable,
            "-m",
            "labelfleet",
            "train",
            str(table),
            "--out",
            f"{folder}/run",
        ]
        command += ["--set", "clusters.count=50", "--json", *flags]
        core_seconds: dict[int, float] = {}
        before, peak, start = psutil.virtual_memory().shared, 0, time.monotonic()
        with Path(folder, "summary.json").open("w+") as output:
            train = psutil.Popen(command, stdout=output)
            while train.poll() is None:
                peak = max(peak, memory_in_use(train, core_seconds) - before)
                time.sleep(1)
            seconds = time.monotonic() - start
            if train.returncode:
                raise subprocess.CalledProcessError(train.returncode, command)
            output.seek(0)
            summary = json.load(output)
    return {
        "rows": summary["rows"],
        "labels": summary["labels"],
        "seconds": round(seconds, 1),
        "core_seconds": round(sum(core_seconds.values()), 1),
        "peak_gb": round(peak / 1e9, 2),
        "samples_f1": round(summary["metrics"]["samples_f1"], 3),
        "commonest_f1": round(summary["baseline"]["samples_f1"], 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[ROWS // 10, ROWS])
    parser.add_argument("flags", nargs="*", help="more flags for labelfleet train, after --")
    options = parser.parse_args()
    for rows in options.rows:
        print(json.dumps(measure(rows, options.flags)), flush=True)


if __name__ == "__main__":
    main()
