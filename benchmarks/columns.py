"""The `default` recipe on business tables, text, and photos with columns.

python -m benchmarks.columns [business] [speed] [thyroid] [text] [photos]

The peer for tables is one HistGradientBoostingClassifier a label, on features built by hand.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.preprocessing import TargetEncoder

import labelfleet
from benchmarks.business import Table, claims, customers, orders
from benchmarks.public_data import data_file
from labelfleet.orchestrator.data.reading import read_dataset

TEST_ROWS = 4000
FOLDER = Path(os.environ.get("LABELFLEET_DATA", ""))  # as in public_data.py


def trained(data: Any, **options: Any) -> Any:
    folder = tempfile.mkdtemp(dir=RUNS.name)
    return labelfleet.train(data, folder, engine="local", **options)


def by_hand(table: Table, rows: int) -> list[np.ndarray]:
    """Each target's (test rows, classes) probabilities, from the first `rows` rows."""
    frame = table.columns.drop(columns=list(table.many))
    dates = [name for name in frame if frame[name].dtype.kind == "M"]
    if len(dates) == 2:
        frame["duration"] = (frame[dates[1]] - frame[dates[0]]).dt.total_seconds()
    for name in dates:
        times = frame.pop(name).dt
        frame[f"{name} weekday"], frame[f"{name} hour"] = times.day_of_week, times.hour
    if table.text:
        text = frame.pop(table.text)
        words = TfidfVectorizer(max_features=200).fit(text[:rows]).transform(text)
        frame = frame.join(pd.DataFrame(words.toarray()).add_prefix("word "))
    frame = frame.astype({name: "category" for name in frame if frame[name].dtype.kind == "O"})
    scores = []
    for target in table.labels.T:
        for name in table.many:
            encoder, column = TargetEncoder(), table.columns[[name]]
            known = encoder.fit_transform(column[:rows], target[:rows])
            frame[name] = np.concatenate([known, encoder.transform(column[rows:])])[:, 0]
        model = HistGradientBoostingClassifier(random_state=0).fit(frame[:rows], target[:rows])
        scores.append(model.predict_proba(frame[rows:]))
    return scores


def business(rows: int = 3000, labels: int = 12) -> None:
    for make in (orders, claims, customers):
        table, names = make(rows + TEST_ROWS, labels, 0), [f"y{n}" for n in range(labels)]
        frame = table.columns.join(pd.DataFrame(table.labels.astype(int), columns=names))
        start = time.perf_counter()
        run = trained(frame[:rows], targets=names)
        ours = run.predict_proba(table.columns[rows:], engine="local")
        middle = time.perf_counter()
        theirs = np.transpose([own[:, 1] for own in by_hand(table, rows)])
        seconds = (middle - start, time.perf_counter() - middle)
        figures = [roc_auc_score(table.labels[rows:], scores) for scores in (ours, theirs)]
        print(
            f"{make.__name__}, {rows} rows, {labels} labels:",
            "AUROC {:.4f} against {:.4f};".format(*figures),
            "{:.1f} s against {:.1f} s".format(*seconds),
            f"({seconds[0] / seconds[1]:.2f});",
            [member.changes for member in run.fitted.members],
            flush=True,
        )


def speed() -> None:
    trained(
        pd.DataFrame({"x": np.arange(300.0) % 17, "y1": 1, "y2": np.arange(300) % 2})
    )  # imports
    business(20_000, 100)


def thyroid() -> None:
    data = read_dataset(str(FOLDER / "mdc/thyroid-L7.arff"))
    assert data.targets is not None
    order, rows = np.random.default_rng(0).permutation(len(data)), 2 * len(data) // 3
    columns = data.table.to_pandas().iloc[order].reset_index(drop=True)
    codes, names = data.targets.codes()[order], list(data.targets.schema.names)
    frame = columns.join(pd.DataFrame(codes, columns=names).map("class {}".format))
    ours = trained(frame[:rows], targets=names).evaluate(frame[rows:], engine="local")
    theirs = [
        np.unique(target[:rows])[own.argmax(1)] == target[rows:]
        for own, target in zip(by_hand(Table(columns, codes), rows), codes.T, strict=True)
    ]
    print(f"thyroid: {ours.metrics['hamming_score']:.4f} against {np.mean(theirs):.4f}")


def text() -> None:
    start = time.perf_counter()
    run = trained(FOLDER / "roco/train.csv.gz")
    seconds = time.perf_counter() - start
    figure = run.evaluate(FOLDER / "roco/test.csv.gz", engine="local").metrics["samples_f1"]
    print(f"ROCO: samples_f1 {figure:.4f}, trained in {seconds:.1f} s")


def photos() -> None:
    """Corel5k alone, beside five irrelevant columns, and with a tag that follows from a price."""
    random, frames, truths = np.random.default_rng(0), [], []
    for part in ("train", "test"):
        data = read_dataset(data_file("corel5k", part))
        assert data.targets is not None
        rows, names = len(data), np.array(data.targets.schema.names)
        columns = {
            "image": list(data.images or ()),
            "price": random.lognormal(3, 1.5, rows).round(2),
            "weight": random.normal(size=rows),
            "city": [f"city {n}" for n in random.integers(200, size=rows)],
            "taken": pd.Timestamp("2020-01-01") + pd.to_timedelta(random.random(rows) * 900, "D"),
            "note": [" ".join(f"w{n}" for n in random.integers(500, size=8)) for _ in range(rows)],
        }
        truths.append([list(names[own]) for own in data.targets.positives.toarray()])
        frames.append(pd.DataFrame(columns).assign(labels=truths[-1]))
    known, new = frames
    dear = [
        own + ["dear"] * (price > 40) for own, price in zip(truths[0], known.price, strict=True)
    ]
    for case, frame, features in [
        ("photos alone", known, None),
        ("five irrelevant columns", known, list(columns)[1:]),
        ("a tag from the price", known.assign(labels=dear), ["price"]),
    ]:
        run = trained(frame, images=FOLDER / "corel5k", features=features, thumbnails=False)
        found = run.predict(new, engine="local").labels
        cells = [[[name in own for name in names] for own in one] for one in (truths[1], found)]
        right = np.mean([("dear" in own) for own in found] == (new.price > 40))
        print(
            f"{case}: samples_f1 of Corel5k's tags {f1_score(*cells, average='samples'):.4f}",
            f"and the price's tag right in {right:.3f}" * ("dear" in run.labels),
            flush=True,
        )


RUNS = tempfile.TemporaryDirectory()
CHECKS = {check.__name__: check for check in (business, speed, thyroid, text, photos)}

if __name__ == "__main__":
    with RUNS:
        for name in sys.argv[1:] or CHECKS:
            CHECKS[name]()
