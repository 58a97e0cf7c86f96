"""Columns to features, against scikit-learn where it has the same transform."""

import json
import logging
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder

from labelfleet import UserError
from labelfleet.orchestrator.data.dataset import Dataset
from labelfleet.orchestrator.features.tables import text
from labelfleet.orchestrator.features.tables.checks import check_columns
from labelfleet.orchestrator.features.tables.encoder import TableEncoder
from labelfleet.orchestrator.features.tables.hashing import table_digests
from labelfleet.orchestrator.scoring.cells import dense
from tests.tables.made_up import as_table


def fitted(table):
    """Through JSON, as a run stores it."""
    return TableEncoder.from_json(json.loads(json.dumps(TableEncoder.fit(table).to_json())))


def test_ordinary_columns_agree_with_scikit_learn():
    random = np.random.default_rng(0)
    numbers = np.where(random.random((50, 3)) < 0.2, np.nan, random.normal(size=(50, 3)))
    words = random.choice(list("abcd"), (50, 1))
    table = pa.table({"word": words[:, 0], **{f"x{i}": numbers[:, i] for i in range(3)}})
    expected = [
        OneHotEncoder(sparse_output=False).fit_transform(words),
        SimpleImputer(add_indicator=True).fit_transform(numbers),
    ]
    matrix = fitted(table).transform(table.select([3, 2, 1, 0]))
    np.testing.assert_allclose(matrix, np.hstack(expected), rtol=1e-5)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x * 1e-30,
        lambda x: x * 1e30,
        lambda x: 1.7e9 + 10 * x,
        lambda x: np.exp(3 * x),
        lambda x: -np.exp(3 * x),
        lambda x: np.where(np.arange(len(x)) == 0, 1e30, x),
        lambda x: np.where(np.arange(len(x)) % 50 == 0, -9999, x),
    ],
)
def test_a_number_keeps_its_order_and_a_usable_scale(spoil):
    values = spoil(np.random.default_rng(0).normal(size=500))
    table = pa.table({"x": values})
    encoded = fitted(table).transform(table)[np.argsort(values), 0]
    assert (np.diff(encoded) >= 0).all() and len(np.unique(encoded)) > 450
    assert 0.3 < encoded[375] - encoded[125] < 3 and abs(encoded).max() < 15


def test_rare_categories_share_an_output_and_mostly_zero_tables_are_sparse():
    table = pa.table({"word": [*"abcdefghij" * 5, *"vwxyz"]})
    matrix = fitted(table).transform(table)
    assert sparse.issparse(matrix) and matrix.sum(axis=0).tolist() == [5] * 11


def test_a_category_is_matched_in_any_case_unless_that_is_ambiguous():
    encoder = fitted(pa.table({"c": ["North", "us", "US"] * 5}))
    new = pa.table({"c": ["NORTH", " north", "us", "US", "Us"]})
    assert dense(encoder.transform(new)).tolist() == [
        *[[1, 0, 0]] * 2,
        *([0, 0, 1], [0, 1, 0], [0, 0, 0]),
    ]
    cities = pa.table({"c": [f"City {n}" for n in range(100)] * 5})
    shouted = pa.table({"c": [f"CITY {n}" for n in range(100)] * 5})
    assert (fitted(cities).transform(cities) != fitted(cities).transform(shouted)).nnz == 0


def test_a_weekend_and_a_night_are_recognized_on_later_dates():
    times = pd.Timestamp("2023-01-01") + pd.to_timedelta(np.arange(3000) * 7.3, "h")
    table = pa.table({"when": times})
    matrix = fitted(table[:1500]).transform(table)
    for label in (times.day_of_week >= 5, times.hour < 6):
        model = LogisticRegression(C=100, max_iter=500).fit(matrix[:1500], label[:1500])
        assert model.score(matrix[1500:], label[1500:]) > 0.97


def test_text_is_scikit_learns_tf_idf(monkeypatch):
    monkeypatch.setattr(text, "IDF_POWER", 1)
    monkeypatch.setattr(text, "PAIR_WEIGHT", 1)
    monkeypatch.setattr(text, "BLOCK_ROWS", 64)
    random = np.random.default_rng(0)
    words = ["Late,", "late", "parcel!", "ÜBER", "über", "42"]
    messages = ["", *(" ".join(random.choice(words, random.integers(1, 9))) for _ in range(200))]
    table = as_table({"message": messages}, text="message")
    ours = fitted(table).transform(table)
    theirs = TfidfVectorizer(ngram_range=(1, 2), binary=True).fit_transform(messages)
    np.testing.assert_allclose(dense(ours @ ours.T), dense(theirs @ theirs.T), atol=0.01)


@pytest.mark.parametrize(
    ("asking", "other", "filler"),
    [("退款", "款退", "我们的商品很好请问"), ("คืน", "นคื", "สวัสดีครับ"), ("😡", "🙂", "ab ")],
)
def test_words_are_found_without_spaces(asking, other, filler):
    random = np.random.default_rng(0)
    label = random.random(400) < 0.5
    around = ["".join(random.choice(list(filler), 6)) for _ in range(800)]
    messages = [around[i] + (asking if y else other) + around[~i] for i, y in enumerate(label)]
    table = as_table({"message": messages}, text="message")
    matrix = fitted(table[:300]).transform(table)
    model = LogisticRegression(C=100).fit(matrix[:300], label[:300])
    assert model.score(matrix[300:], label[300:]) > 0.95


def test_nothing_stored_is_a_rows_value_or_a_rare_word():
    random = np.random.default_rng(0)
    amounts = random.lognormal(5, 1.5, 300).round(2) + 0.003
    columns = {
        "amount": amounts,
        "age": random.normal(40, 9, 300),
        "once": np.where(np.arange(300) == 7, 1234.56, 0),
        "known_once": np.where(np.arange(300) == 7, 6543.21, np.nan),
        "email": [f"secret{n}@example.org" for n in range(300)],
        "plan": ["common"] * 296 + ["secret"] * 4,
        "message": [f"please call secret{n // 4}" for n in range(300)],
    }
    encoder = fitted(as_table(columns, text="message"))
    stored = json.dumps(encoder.to_json())
    assert "secret" not in stored and "common" in stored
    assert len(encoder.parts[-1].vocabulary.hashes) == 3  # please, call, and their pair
    numbers = abs(np.array(re.findall(r"\d+\.\d+(?:e[-+]\d+)?", stored), float))
    for value in [*amounts, *columns["age"], 1234.56, 6543.21, 300**0.5 / 1234.56]:
        assert not np.isclose(numbers, value, rtol=1e-6, atol=0).any()


def test_digests_follow_the_values_and_not_their_storage():
    numbers = np.array([[0.1, 0, 1700000001], [0.1, 0, 1700000002], [np.nan, 2, 0], [2, np.nan, 0]])
    table = pa.table(dict(zip("abc", numbers.T, strict=True)))
    narrow = table.cast(pa.schema({"a": pa.float32(), "b": pa.float32(), "c": pa.int64()}))
    forms = (table, narrow, numbers, sparse.csr_array(numbers))
    assert len({table_digests(form).tobytes() for form in forms}) == 1
    assert len(set(table_digests(table))) == 4
    words = pa.table({"a": ["x", "y", "2.0"], "b": ["y", "x", None]})
    alike = pa.table({"a": pa.array([" x", "y", "2"]).dictionary_encode(), "b": ["y", "x", ""]})
    assert table_digests(words).tolist() == table_digests(alike).tolist()
    assert len(set(table_digests(words))) == 3


def checked(columns):
    random = np.random.default_rng(0)
    known = {"euros": random.lognormal(4, 1, 500), "region": ["north", "south"] * 250}
    known["rarely"] = np.where(random.random(500) < 0.98, np.nan, 1)
    rows = len(next(iter(columns.values())))
    new = pa.table({name: values[:rows] for name, values in known.items()} | columns)
    check_columns(fitted(pa.table(known)), Dataset("new.csv", [""] * rows, None, table=new))


@pytest.mark.parametrize(("name", "blank"), [("euros", np.nan), ("region", "")])
def test_a_column_that_is_all_blank_is_refused(name, blank):
    with pytest.raises(UserError, match=f"new.csv: every row is blank in '{name}'"):
        checked({name: [blank] * 30})
    checked({name: [blank]})
    checked({"rarely": [np.nan] * 30})


@pytest.mark.parametrize(
    ("factor", "rows", "warns"),
    [(100, 50, True), (0.01, 50, True), (100, 3, True), (1.5, 50, False), (20, 1, False)],
)
def test_a_column_in_another_unit_is_named(factor, rows, warns, caplog):
    with caplog.at_level(logging.WARNING):
        checked({"euros": factor * np.random.default_rng(1).lognormal(4, 1, rows)})
    assert ("Column 'euros'" in caplog.text) == warns
