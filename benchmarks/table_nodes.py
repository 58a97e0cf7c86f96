"""A whole `train` of the default recipe on a folder of Parquet files, on one-CPU Ray nodes.

python -m benchmarks.table_nodes [--nodes 1 2] [--rows 100000] [--data FOLDER]

The table is that of `benchmarks.scale`. The driver, the head and the nodes together are pinned to
as many cores as there are nodes, so one node cannot borrow a second core. It needs Linux.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pyarrow import parquet

from benchmarks.scale import LABELS, WIDTH, generated_table
from tests.cluster.clusters import local_cluster

FILE_ROWS = 5000
STORE_BYTES = 5 * 2**30


def write_folder(folder: Path, rows: int, labels: int, width: int) -> None:
    folder.mkdir(parents=True)
    table = generated_table(rows, labels, width)
    for start in range(0, rows, FILE_ROWS):
        part = table.slice(start, FILE_ROWS)
        parquet.write_table(part, folder / f"{start:09}.parquet", use_dictionary=False)


def measure(data: Path, nodes: int, cores: list[int]) -> dict[str, float]:
    os.sched_setaffinity(0, cores[:nodes])  # the processes that start from here inherit it
    with local_cluster() as cluster, tempfile.TemporaryDirectory() as folder:
        for _ in range(nodes):
            cluster.add_node(object_store_memory=STORE_BYTES)
        command = [sys.executable, "-m", "labelfleet", "train", str(data), "--json"]
        command += ["--out", f"{folder}/run", "--address", cluster.address]
        start = time.perf_counter()
        summary = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        seconds = round(time.perf_counter() - start, 1)
    return {"nodes": nodes, "seconds": seconds, "samples_f1": summary["metrics"]["samples_f1"]}


def compare(data: Path, counts: list[int]) -> None:
    seconds, cores = list[float](), sorted(os.sched_getaffinity(0))
    for nodes in counts:
        found = measure(data, nodes, cores)
        seconds.append(found["seconds"])
        print(json.dumps(found | {"speedup": round(seconds[0] / seconds[-1], 2)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--labels", type=int, default=LABELS)
    parser.add_argument("--width", type=int, default=WIDTH)
    parser.add_argument("--data", type=Path, help="where to keep the table for later runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data = options.data or Path(folder, "table")
        if not data.exists():
            write_folder(data, options.rows, options.labels, options.width)
        compare(data, options.nodes)


if __name__ == "__main__":
    main()
