"""Time to read a label file of a million rows, beside pandas with scikit-learn's binarizer.

python benchmarks/reading.py [--rows N]
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.preprocessing import MultiLabelBinarizer

from labelfleet.orchestrator.data.reading import read_dataset

LABELS = 20_000
COLUMNS = 20


def binarized(lists: pd.Series) -> int:
    return int(MultiLabelBinarizer(sparse_output=True).fit_transform(lists).nnz)


def pair_matrix(path: Path) -> int:
    frame = pd.read_csv(path)
    places = (frame["image"].factorize()[0], frame["label"].factorize()[0])
    return int(sparse.csr_array((np.ones(len(frame), bool), places)).nnz)


# Each gives the number of assignments, which must agree with ours.
PEERS: dict[str, Callable[[Path], int]] = {
    "lists.csv": lambda path: binarized(pd.read_csv(path)["labels"].str.split(";")),
    "imageclef.tsv": lambda path: binarized(
        pd.read_csv(path, sep="\t", header=None)[1].str.split(",")
    ),
    "columns.csv": lambda path: int(sparse.csr_array(pd.read_csv(path, index_col=0).values).nnz),
    "pairs.csv": pair_matrix,
    "lists.parquet": lambda path: binarized(pd.read_parquet(path)["labels"]),
    "lists.jsonl": lambda path: binarized(pd.read_json(path, lines=True)["labels"]),
}


def write_files(folder: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    ids = [f"image_{row:07}.jpg" for row in range(rows)]
    names = [f"C{label:07}" for label in range(LABELS)]
    drawn = (LABELS * random.random((rows, 5)) ** 3).astype(int).tolist()
    lists = [[names[label] for label in row] for row in drawn]
    frame = pd.DataFrame({"image": ids, "labels": lists})
    frame.to_parquet(folder / "lists.parquet")
    pairs = frame[: rows // 5].explode("labels").rename(columns={"labels": "label"})
    pairs.to_csv(folder / "pairs.csv", index=False)
    bits = (random.random((rows, COLUMNS)) < 0.2).astype(np.int8)
    pd.DataFrame(bits, pd.Index(ids, name="image"), names[:COLUMNS]).to_csv(folder / "columns.csv")
    both = list(zip(ids, lists, strict=True))
    texts = {
        "lists.csv": ["image,labels", *(f"{name},{';'.join(row)}" for name, row in both)],
        "imageclef.tsv": [f"{name[:-4]}\t{','.join(row)}" for name, row in both],
        "lists.jsonl": [json.dumps({"image": name, "labels": row}) for name, row in both],
    }
    for name, lines in texts.items():
        (folder / name).write_text("\n".join(lines) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), rows)
        print("| File | labelfleet, s | pandas, s | Ratio |\n| --- | --- | --- | --- |")
        for name, peer in PEERS.items():
            start = time.perf_counter()
            targets = read_dataset(Path(folder, name)).targets
            middle = time.perf_counter()
            assignments = peer(Path(folder, name))
            ours, theirs = middle - start, time.perf_counter() - middle
            if targets is None or targets.positives.nnz != assignments:
                raise SystemExit(f"{name}: the readers disagree")
            print(f"| `{name}` | {ours:.1f} | {theirs:.1f} | {theirs / ours:.1f} |", flush=True)


if __name__ == "__main__":
    main()
