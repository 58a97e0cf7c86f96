import shutil

import numpy as np
import pandas as pd
import pytest

from labelfleet import UserError, review, train
from labelfleet.orchestrator.scoring import label_errors
from labelfleet.workers.targets import Targets
from tests.pipeline.made_up import as_tags, rows_of, tagged, write_rows, write_table

# It fits its training rows exactly, so only a model that has not seen a row can doubt it.
MEMORIZING = {"method": "powerset", "base.kind": "extra_trees", "base.params.n_estimators": 20}


def test_flipped_tags_come_first_in_rows_that_were_trained_on_and_in_new_ones(tmp_path):
    x, y = tagged(500, width=4, noise=0)
    flipped = {(row, row % 4) for row in range(0, 500, 17)}
    y[tuple(zip(*flipped, strict=True))] ^= True
    part = write_table(tmp_path / "a.csv", x[:350], y[:350])
    run = train(part, tmp_path / "run", overrides=MEMORIZING)
    review(run, write_table(tmp_path / "all.csv", x, y), tmp_path / "review.csv")
    table = pd.read_csv(tmp_path / "review.csv")
    assert list(table) == ["id", "label", "given", "score"]
    cells = [(int(id[1:]), int(label[1:])) for id, label in zip(table.id, table.label, strict=True)]
    assert table.given.tolist() == [y[cell] for cell in cells]
    assert len(flipped.intersection(cells[:45])) > len(flipped) / 2
    new = [place for place, (row, _) in enumerate(cells) if row >= 350]
    scores = run.predict_proba(tmp_path / "all.csv")
    expected = [scores[cells[at][0], run.labels.index(table.label[at])] for at in new]
    np.testing.assert_allclose(table.score[new], expected, atol=1e-4)


def test_wrong_classes_come_first_and_only_an_earlier_review_is_replaced(tmp_path):
    x = np.random.default_rng(0).normal(size=(300, 2))
    x += np.sign(x)
    wrong = np.flatnonzero(x[:, 0] > 0)[:5]
    sizes = np.where((x[:, 0] < 0) | np.isin(np.arange(300), wrong), "=small", "large")
    frame = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "size": sizes, "up": x[:, 1] > 0})
    run = train(
        frame, tmp_path / "run", targets="size,up", overrides={"method": "binary_relevance"}
    )
    frame.to_parquet(out := tmp_path / "mine.parquet")
    with pytest.raises(UserError, match="--overwrite"):
        review(run, frame, out)
    assert pd.read_parquet(out).equals(frame)
    review(run, frame, out, overwrite=True)
    found = review(run, frame, out)
    first = pd.read_parquet(out)[:5]
    assert sorted(first.id.astype(int) - 1) == wrong.tolist()
    assert set(zip(first.label, first.given, strict=True)) == {("size", "=small")}
    assert found.to_pandas()[:5].equals(first)
    review(run, frame, tmp_path / "review.csv")
    assert ",=small" not in (tmp_path / "review.csv").read_text()
    with pytest.raises(UserError, match="too few distinct rows"):
        review(run, frame[:10])


def test_the_page_shows_pictures_filters_and_lists_copies(tmp_path, pictures, tiny, browser):
    rows = rows_of(pictures)
    copy = shutil.copy(rows[0][0], tmp_path / "<b>copy.png")
    data = write_rows(tmp_path / "data.csv", [*rows, (copy, "<i>odd"), rows[1]])
    found = review(train(data, tmp_path / "run", overrides=tiny), data, tmp_path / "review.html")
    assert found.copies == [[rows[0][0], str(copy)]]
    browser.open(tmp_path / "review.html")
    assert browser.texts(".filtered .tag") == found.labels
    assert browser.texts("#copies h3") == found.copies[0]
    assert len(browser.texts("img[src^='data:image/jpeg']")) == len(found) + 2
    assert not browser.texts("b, i")
    browser.value(
        "const list = document.querySelector('select');"
        "list.value = document.querySelector('.card').dataset.label;"
        "list.dispatchEvent(new Event('change', {bubbles: true}))"
    )
    shown = browser.texts(".filtered .card:not([hidden]) .tag")
    assert shown == [label for label in found.labels if label == found.labels[0]]
    assert browser.fits_width(360)


def test_support_from_other_labels_is_what_a_loop_gives(monkeypatch):
    monkeypatch.setattr(label_errors, "PAIRS_AT_ONCE", 50)
    y = np.random.default_rng(0).random((60, 5)) < 0.4
    found = label_errors._from_other_labels(as_tags(y).positives)
    for value, row, label in zip(found, *y.nonzero(), strict=True):
        rest, others = np.delete(y, row, 0), set(np.flatnonzero(y[row])) - {label}
        shares = [(rest[:, label] & rest[:, other]).sum() / y[:, other].sum() for other in others]
        assert not others or value == pytest.approx(np.mean(shares))


def test_a_blank_does_not_disagree_with_a_copy():
    truth = Targets.from_tags(
        "ab", [[1, 0], [0, 0], [1, 1], [1, 0]], [[0, 0], [1, 0], *[[0, 0]] * 2]
    )
    found = label_errors.disagreeing_copies(np.array([7, 7, 3, 3]), truth)
    assert [rows.tolist() for rows in found] == [[2, 3]]
