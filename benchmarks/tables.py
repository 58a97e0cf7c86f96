"""The `fast` recipe, fit and top five in a warm process, beside scikit-learn's one-vs-rest.

python -m benchmarks.tables
"""

import time
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import normalize

from benchmarks.public_data import data_file
from orchestrator.config.loading import load_recipe
from orchestrator.data.alignment import align_targets
from orchestrator.data.reading import read_dataset
from orchestrator.data.table_encoder import TableEncoder
from orchestrator.engines.local import LocalEngine
from orchestrator.pipeline.fitting import fit_model
from orchestrator.scoring.ranking import top_k
from workers.features import Features
from workers.targets import Targets


def ours(x: Any, targets: Targets, new: Any) -> np.ndarray:
    fitted = fit_model(Features.of(x), targets, load_recipe("fast"), LocalEngine(), validate=False)
    return fitted.scores(new)


def one_vs_rest(x: Any, targets: Targets, new: Any) -> np.ndarray:
    model = OneVsRestClassifier(LogisticRegression(C=10, solver="liblinear"), n_jobs=-1)
    return model.fit(normalize(x), targets.positives.astype(int)).decision_function(normalize(new))


def main() -> None:
    for name in ("bibtex", "delicious"):
        known = read_dataset(data_file(name, "train"))
        new = read_dataset(data_file(name, "test"), layout=known.layout)
        encoder = TableEncoder.fit(known.table)
        x, x_test = encoder.transform(known.table), encoder.transform(new.table)
        truth = align_targets(new.targets, known.targets.schema).positives.toarray()
        seconds = []
        for method in (one_vs_rest, ours):
            common = np.argsort(-known.targets.counts())[:4]
            method(x[:500], known.targets.take(slice(500)).select(common), x_test[:9])
            start = time.perf_counter()
            best = top_k(method(x, known.targets, x_test), 5)
            seconds.append(time.perf_counter() - start)
            hits = np.take_along_axis(truth, best, 1)
            print(f"{name} {method.__name__}: {seconds[-1]:.1f} s, P@1 {hits[:, 0].mean():.4f}")
        print(f"{name}: {seconds[0] / seconds[1]:.2f}x", flush=True)


if __name__ == "__main__":
    main()
