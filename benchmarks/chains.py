"""Chains of logistic regressions, fit and predict, beside scikit-learn on warm joblib workers.

    LABELFLEET_DATA=DIR python benchmarks/chains.py [--article] [yeast enron bibtex delicious]

Both sides get the same matrices and chain orders, and vote in the same way. With --article, links
are fed predictions, and each chain gets the rows and features that the `ecc` recipe would give it.
"""

import argparse
import functools
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import psutil
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.multioutput import ClassifierChain

from labelfleet.orchestrator.config.loading import load_recipe
from labelfleet.orchestrator.data.alignment import align_targets
from labelfleet.orchestrator.data.reading import read_dataset
from labelfleet.orchestrator.features.tables.encoder import TableEncoder
from labelfleet.orchestrator.methods.table import method_of
from labelfleet.orchestrator.workflows.estimators import ClassifierChainEnsemble
from labelfleet.workers.features import Features
from labelfleet.workers.targets import Targets
from labelfleet.workers.units import Split, TrainingData, Unit

# files, chains, repeats
SETS = {
    "yeast": ("yeast/yeast-{}.arff", 10, 7),
    "enron": ("enron/enron-{}.arff", 10, 3),
    "bibtex": ("bibtex/bibtex-{}.arff", 10, 1),
    "delicious": ("delicious_xmc/{}.txt", 2, 1),
}


def load(pattern: str) -> tuple[Any, np.ndarray, Any, np.ndarray]:
    path = str(Path(os.environ["LABELFLEET_DATA"]) / pattern)
    train = read_dataset(path.format("train"))
    test = read_dataset(path.format("test"), layout=train.layout)
    encoder = TableEncoder.fit(train.table)
    X, X_test = (encoder.transform(part.table).astype(np.float64) for part in (train, test))
    y, y_test = train.targets.codes(), align_targets(test.targets, train.targets.schema).codes()
    varies = y.any(axis=0)  # scikit-learn's chain refuses a label that no training row has
    return X, y[:, varies], X_test, y_test[:, : len(varies)][:, varies]


def their_chain(unit: Unit, X: Any, y: np.ndarray, X_test: Any) -> np.ndarray:
    warnings.simplefilter("ignore")
    chain = ClassifierChain(LogisticRegression(), order=unit.columns)
    return chain.fit(X, y).predict_proba(X_test)


def their_article_chain(unit: Unit, X: Any, y: np.ndarray, X_test: Any) -> np.ndarray:
    warnings.simplefilter("ignore")
    X, y = X[unit.rows][:, unit.feature_columns], y[unit.rows]
    X_test = X_test[:, unit.feature_columns]
    scores = np.zeros((X_test.shape[0], y.shape[1]))
    for label in unit.columns:
        if y[:, label].any():
            link = LogisticRegression().fit(X, y[:, label])
            scores[:, label] = link.predict_proba(X_test)[:, 1]
            X, X_test = append(X, link.predict(X)), append(X_test, scores[:, label] > 0.5)
    return scores


def append(X: Any, column: np.ndarray) -> Any:
    if sparse.issparse(X):
        return sparse.hstack([X, sparse.csr_array(column[:, None])], format="csr")
    return np.c_[X, column]


@functools.cache
def children() -> list[psutil.Process]:
    return psutil.Process().children()  # a slow search, so not repeated inside a timing


def clocks() -> np.ndarray:
    """Wall seconds, and the core-seconds of this process and its workers."""
    workers = sum(sum(child.cpu_times()[:2]) for child in children())
    return np.array([time.perf_counter(), time.process_time() + workers])


def timed(work: Callable[[], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    start = clocks()
    result = work()
    return clocks() - start, result


def compare(name: str, article: bool, workers: joblib.Parallel) -> str:
    pattern, count, repeats = SETS[name]
    X, y, X_test, y_test = load(pattern)
    recipe = load_recipe("ecc" if article else "default", {"method": "ecc", "chains.count": count})
    targets = Targets.from_tags([str(label) for label in range(y.shape[1])], y)
    data = TrainingData(Features.of(X), targets, Split.without_validation(len(y)))
    units = method_of(recipe).plan(data, method_of(recipe).learner()).units
    chains = recipe.chains
    ensemble = ClassifierChainEnsemble(
        n_chains=count,
        row_rate=chains.row_rate,
        col_rate=chains.col_rate,
        chain_inputs=chains.inputs,
        random_state=recipe.seed,
    )

    def theirs() -> np.ndarray:
        task = joblib.delayed(their_article_chain if article else their_chain)
        scores = np.array(workers(task(unit, X, y, X_test) for unit in units))
        return (scores > 0.5).sum(axis=0) + scores.mean(axis=0) > (count + 1) / 2

    def ours() -> np.ndarray:
        return ensemble.fit(X, y).predict(X_test)

    runs = [(timed(theirs), timed(ours)) for _ in range(repeats)]
    if ensemble.orders_ != [unit.columns.tolist() for unit in units]:
        raise RuntimeError("The two sides ran different chains.")
    slow, fast = np.median([[seconds for seconds, _ in run] for run in runs], axis=0)
    f1 = " / ".join(f"{f1_score(y_test, said, average='micro'):.4f}" for _, said in runs[-1])
    ratios = " | ".join(f"{ratio:.1f}" for ratio in slow / fast)
    return f"| {name} ({count}) | {slow[0]:.2f} s | {fast[0]:.2f} s | {ratios} | {f1} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS))
    parser.add_argument("--article", action="store_true")
    options = parser.parse_args()
    X, y = np.eye(4), np.eye(4, dtype=int)
    print(
        "| Data (chains) | scikit-learn | labelfleet | Ratio | In core-seconds | Micro-F1 of each |"
    )
    print("| --- " * 6 + "|")
    with joblib.Parallel(n_jobs=-1) as workers:
        # Neither side's imports are timed.
        workers(joblib.delayed(their_chain)(Unit(0, np.arange(4), 0), X, y, X) for _ in range(16))
        ClassifierChainEnsemble().fit(X, y)
        for name in options.sets:
            print(compare(name, options.article, workers), flush=True)


if __name__ == "__main__":
    main()
