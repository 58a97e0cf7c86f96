"""The `fast` estimator's fit and top five in a warm process, beside napkinXC and Omikuji.

python -m benchmarks.tables

Each time follows a warm-up, and is the median of three runs; of one for Omikuji.
It needs the `peers` extra.
"""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import MultiLabelBinarizer, normalize

from benchmarks.public_data import data_file
from labelfleet import LabelClusterClassifier
from labelfleet.orchestrator.config.loading import load_recipe
from labelfleet.orchestrator.data.alignment import align_targets
from labelfleet.orchestrator.data.reading import read_dataset
from labelfleet.orchestrator.features.tables.encoder import TableEncoder
from labelfleet.orchestrator.scoring.ranking import marked


def load(name: str) -> tuple[Any, Any, Any, Any]:
    """The training and test rows and their tags. Tags that only the test rows have come last."""
    if name != "roco":
        known = read_dataset(data_file(name, "train"))
        new = read_dataset(data_file(name, "test"), layout=known.layout)
        encoder, truth = (
            TableEncoder.fit(known.table),
            align_targets(new.targets, known.targets.schema),
        )
        x, x_test = (encoder.transform(one.table) for one in (known, new))
        return x, known.targets.positives, x_test, truth.positives
    folder = Path(data_file("bibtex", "train")).parents[1] / "roco"
    known, new = (pd.read_csv(folder / f"{part}.csv.gz") for part in ("train", "test"))
    words = TfidfVectorizer(dtype=np.float32).fit(known.caption)
    tags = [one.concepts.str.split(";") for one in (known, new)]
    own, other = (set(one.explode()) for one in tags)
    coder = MultiLabelBinarizer(classes=[*sorted(own), *sorted(other - own)], sparse_output=True)
    y, y_test = (sparse.csr_array(coder.fit_transform(one)) for one in tags)
    return words.transform(known.caption), y[:, : len(own)], words.transform(new.caption), y_test


def write_file(path: str, x: Any, y: Any) -> str:
    """In the format of the Extreme Classification Repository."""
    with open(path, "wb") as file:
        file.write(f"{x.shape[0]} {x.shape[1]} {y.shape[1]}\n".encode())
        dump_svmlight_file(x, y.astype(int), file, multilabel=True)
    return path


def precisions(truth: Any, best: np.ndarray) -> str:
    hits = marked(sparse.csr_array(truth, dtype=bool), best)
    return ", ".join(f"P@{k} {hits[:, :k].mean():.4f}" for k in (1, 3, 5))


def ours(x: Any, y: Any, new: Any) -> np.ndarray:
    fast = load_recipe("fast").head.model_dump(exclude_defaults=True)
    model = LabelClusterClassifier(head_params=fast, random_state=0)
    return model.fit(x, y).predict_top_k(new, 5)[0]


def napkinxc(x: Any, y: Any, new: Any) -> np.ndarray:
    from napkinxc.models import PLT

    with tempfile.TemporaryDirectory() as folder:
        model = PLT(folder, seed=0)  # it scales rows to unit length, and uses every core
        # As lists, since version 0.7.2 crashes on a matrix of labels.
        model.fit(sparse.csr_matrix(x), sparse.lil_array(y).rows.tolist())
        return np.array(model.predict(sparse.csr_matrix(new), top_k=5))


def omikuji(x: Any, y: Any, new: Any) -> np.ndarray:
    """With one tree. It trains only from a file, and predicts a row at a time."""
    from omikuji import Model

    settings = Model.default_hyper_param()
    settings.n_trees = 1
    with tempfile.TemporaryDirectory() as folder:
        model = Model.train_on_data(write_file(os.path.join(folder, "train"), x, y), settings)
    new = normalize(sparse.csr_matrix(new))
    rows = (zip(row.indices.tolist(), row.data.tolist(), strict=True) for row in new)
    return np.array([[label for label, _ in model.predict(list(row), top_k=5)] for row in rows])


def main() -> None:
    for name in ("roco", "bibtex", "delicious"):
        x, y, x_test, truth = load(name)
        seconds = {}
        for method, runs in ((ours, 3), (napkinxc, 3), (omikuji, 1)):
            method(x[:1000], y[:1000], x_test[:100])
            times = []
            for _ in range(runs):
                start = time.perf_counter()
                best = method(x, y, x_test)
                times.append(time.perf_counter() - start)
            seconds[method] = np.median(times)
            ratio = f"({seconds[method] / seconds[ours]:.1f}x ours)"
            figures = f"{seconds[method]:.2f} s {ratio}, {precisions(truth, best)}"
            print(f"{name} {method.__name__}: {figures}", flush=True)


if __name__ == "__main__":
    main()
