"""Tables as businesses have them, from a file to figures on later rows."""

import numpy as np
import pandas as pd
import pytest

from labelfleet import load, train
from labelfleet.orchestrator.data.reading import read_dataset
from tests.data.helpers import answers

FILLER = ["order", "parcel", "today", "please", "thanks", "again", "about", "the", "my", "item"]


def orders(rows, seed, year):
    random = np.random.default_rng(seed)
    hours = pd.to_timedelta(random.integers(24 * 365, size=rows), "h")
    placed, is_angry = pd.Timestamp(year, 1, 1) + hours, random.random(rows) < 0.3
    messages = [
        " ".join([*random.choice(FILLER, 6), "broken" if angry else "fine", f"ref{seed}x{row}z"])
        for row, angry in enumerate(is_angry)
    ]
    amount = random.lognormal(3, 2, rows).round(2)
    frame = pd.DataFrame({"amount": amount, "placed": placed, "message": messages})
    frame["city"] = [f"city {number}" for number in random.integers(200, size=rows)]
    tags = {"y_small": amount < 8, "y_weekend": placed.day_of_week > 4, "y_angry": is_angry}
    return frame.assign(**{name: own.astype(int) for name, own in tags.items()})


def test_an_amount_a_date_and_a_message_are_learned_and_no_message_is_stored(tmp_path):
    known, later = orders(1500, 0, 2023), orders(500, 1, 2025)
    known.to_csv(tmp_path / "orders.csv", index=False)
    train(tmp_path / "orders.csv", tmp_path / "run")
    predicted = load(tmp_path / "run").predict(later.iloc[:, :4]).to_pandas()["labels"]
    for name in later.columns[4:]:
        assert (predicted.map(lambda own, name=name: name in own) == later[name]).mean() > 0.97
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("run/**/*.*"))
    assert b"ref0x" not in stored


@pytest.mark.parametrize("words", [("late ", "broken ", "refund "), ("迟到了", "坏掉了", "要退款")])
def test_a_file_of_text_and_labels_needs_no_options(words, tmp_path):
    random, names = np.random.default_rng(0), np.array(["a", "b", "c"])
    filler = (
        [word + " " for word in FILLER] if words[0].isascii() else list("我的订单今天请谢再关于")
    )
    tags = random.random((400, 3)) < 0.4
    texts = [
        "".join(random.permutation([*random.choice(filler, 6), *np.array(words)[own]]))
        for own in tags
    ]
    frame = pd.DataFrame({"text": texts, "labels": [";".join(names[own]) for own in tags]})
    frame.to_csv(tmp_path / "texts.csv", index=False)
    assert train(tmp_path / "texts.csv", tmp_path / "run").metrics["micro_f1"] > 0.97


def test_photos_and_columns_are_learned_together(pictures, tiny, tmp_path):
    def with_price(path, seed):
        data = read_dataset(path)
        price = np.random.default_rng(seed).choice([5, 500], len(data)) + np.arange(len(data)) / 50
        tags = [
            own + ["dear"] * int(p > 100)
            for own, p in zip(answers(data.targets), price, strict=True)
        ]
        return pd.DataFrame({"image": list(data.images), "price": price, "labels": tags})

    known, new = with_price(pictures, 0), with_price(pictures.with_name("test.csv"), 1)
    train(known, tmp_path / "run", images=pictures.parent, features="price", overrides=tiny)
    run = load(tmp_path / "run")
    predicted = run.predict(new).to_pandas()["labels"]
    assert (predicted.map(lambda own: "dear" in own) == (new["price"] > 100)).mean() >= 0.95
    assert run.evaluate(new).metrics["auroc"] > 0.75
