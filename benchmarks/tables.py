"""The `fast` recipe, fit and top five in a warm process, beside scikit-learn and napkinXC.

python -m benchmarks.tables

Each time is the median of three runs that follow a warm-up. It needs the `peers` extra.
"""

import tempfile
import time
from typing import Any

import numpy as np
from napkinxc.models import PLT
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import normalize

from benchmarks.public_data import data_file
from labelfleet.orchestrator.config.loading import load_recipe
from labelfleet.orchestrator.data.alignment import align_targets
from labelfleet.orchestrator.data.reading import read_dataset
from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.features.tables.encoder import TableEncoder
from labelfleet.orchestrator.pipeline.fitting import fit_model
from labelfleet.orchestrator.pipeline.splitting import RowConstraints
from labelfleet.orchestrator.scoring.ranking import top_k
from labelfleet.workers.features import Features
from labelfleet.workers.targets import Targets


def ours(x: Any, targets: Targets, new: Any) -> np.ndarray:
    fitted = fit_model(
        Features.of(x),
        targets,
        load_recipe("fast"),
        LocalEngine(),
        rows=RowConstraints(np.arange(len(targets)), validate=False),
    )
    return top_k(fitted.scores(new), 5)


def one_vs_rest(x: Any, targets: Targets, new: Any) -> np.ndarray:
    model = OneVsRestClassifier(LogisticRegression(C=10, solver="liblinear"), n_jobs=-1)
    model.fit(normalize(x), targets.positives.astype(int))
    return top_k(model.decision_function(normalize(new)), 5)


def napkinxc(x: Any, targets: Targets, new: Any) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        model = PLT(folder, seed=0)  # it scales rows to unit length, and uses every core
        model.fit(sparse.csr_matrix(x), sparse.csr_matrix(targets.positives, dtype=np.float32))
        return np.array(model.predict(sparse.csr_matrix(new), top_k=5))


def main() -> None:
    for name in ("bibtex", "delicious"):
        known = read_dataset(data_file(name, "train"))
        new = read_dataset(data_file(name, "test"), layout=known.layout)
        encoder = TableEncoder.fit(known.table)
        x, x_test = encoder.transform(known.table), encoder.transform(new.table)
        truth = align_targets(new.targets, known.targets.schema).positives.toarray()
        seconds = {}
        for method in (ours, one_vs_rest, napkinxc):
            method(x[:2000], known.targets.take(np.arange(2000)), x_test)
            times = []
            for _ in range(3):
                start = time.perf_counter()
                best = method(x, known.targets, x_test)
                times.append(time.perf_counter() - start)
            seconds[method] = np.median(times)
            hits = np.take_along_axis(truth, best, 1)
            print(
                f"{name} {method.__name__}: {seconds[method]:.2f} s",
                f"({seconds[method] / seconds[ours]:.1f}x ours),",
                *(f"P@{k} {hits[:, :k].mean():.4f}" for k in (1, 3, 5)),
                flush=True,
            )


if __name__ == "__main__":
    main()
