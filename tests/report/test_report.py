import csv
import json
import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix, f1_score

from labelfleet import UserError, sweep, train
from labelfleet.orchestrator.report import mistakes
from labelfleet.orchestrator.report.charts import BOTTOM, LEFT, RIGHT, TOP, Axis, Chart, Series
from labelfleet.orchestrator.report.label_figures import label_table
from labelfleet.orchestrator.report.names import Names
from labelfleet.workers.targets import UNKNOWN, Schema, Targets
from tests.report.made_up import measured

MARKUP = ["<script>", "</script><img src=x onerror=alert(1)>", "\"'&amp <!--"]
DENSE = {"head.kind": "dense", "head.hidden": 16, "head.epochs": 4}


def write_tags(file, names, rows=120):
    x = np.random.default_rng(0).normal(size=(rows, len(names)))
    lines = (
        {"id": f"<b>{row}", **{f"x{i}": v for i, v in enumerate(values)}}
        | {"labels": [name for name, v in zip(names, values, strict=True) if v > 0]}
        for row, values in enumerate(x)
    )
    file.write_text("\n".join(map(json.dumps, lines)))
    return file


def test_a_run_shows_its_figures_and_markup_stays_text(tmp_path, browser):
    data = write_tags(tmp_path / "<i>data.jsonl", [*MARKUP, "C01"])
    (tmp_path / "names.csv").write_text("C01,<u>lung\n")
    run = train(data, tmp_path / "run", overrides=DENSE, label_names=tmp_path / "names.csv")
    browser.open(tmp_path / "run" / "report.html")
    assert browser.texts("h1") == ["<i>data.jsonl"]
    assert browser.texts(".headlines b")[0] == f"{run.metrics['samples_f1']:.3f}"
    assert f"{run.summary['baseline']['samples_f1']:.3f}" in browser.texts(".headlines span")[0]
    low, high = run.intervals["samples_f1"]
    assert browser.texts(".interval")[0] == f"{low:.3f} to {high:.3f}"
    assert browser.texts("figure h3") == [
        *("F1 against label frequency", "Precision against recall", "Calibration"),
        *("Threshold curve", "Learning curves", "Cluster sizes", "Task times"),
    ]
    assert set(browser.texts("#labels td:first-child")) == {*MARKUP, "<u>lung"}
    shown = dict(zip(*(browser.texts(f"#labels td:nth-child({n})") for n in (2, 8)), strict=True))
    assert shown == {name: f"{own['f1']:.3f}" for name, own in run.summary["per_label"].items()}
    assert {text[:3] for text in browser.texts(".examples h3")} == {"<b>"}
    assert not browser.texts("img, u, h1 i, h3 b")


def test_20000_labels_make_a_small_page_that_filters_sorts_and_turns(tmp_path, browser):
    random = np.random.default_rng(0)
    lines = (
        {"x": random.normal(), "y": random.normal(), "labels": ["common", *map("L{}".format, own)]}
        for own in np.arange(20_000).reshape(100, -1)
    )
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, lines)))
    train(tmp_path / "data.jsonl", tmp_path / "run", overrides={"method": "clusters"})
    page = tmp_path / "run" / "report.html"
    browser.open(page)
    assert page.stat().st_size < 1.5e6
    assert browser.value("document.querySelectorAll('*').length") < 1500
    assert browser.texts("#labels td:first-child")[0] == "common"
    browser.value("document.querySelector('#labels th button').click()")
    browser.value("document.querySelector('#labels .on').click()")
    assert browser.texts("#labels td:first-child")[:2] == ["L24", "L25"]
    browser.value(
        "const box = document.querySelector('#labels input');"
        "box.value = 'l19999'; box.dispatchEvent(new Event('input'))"
    )
    assert browser.texts("#labels td:first-child") == ["L19999"]


def test_evaluate_writes_a_page_and_replaces_only_an_earlier_one(tmp_path, browser):
    names = [*MARKUP, "a"]
    run = train(write_tags(tmp_path / "a.jsonl", names, 60), tmp_path / "run", overrides=DENSE)
    data, page = write_tags(tmp_path / "b.jsonl", names, 200), tmp_path / "run" / "report.html"
    with pytest.raises(UserError, match="--overwrite"):
        run.evaluate(data, report=page)
    run.evaluate(data, report=page, overwrite=True)
    found = run.evaluate(data, report=page, threshold=0.5)
    browser.open(page)
    assert "trained on 60 of the 200 rows" in browser.texts("p")[0]
    assert browser.texts(".headlines b")[0] == f"{found.metrics['samples_f1']:.3f}"
    assert set(browser.texts("#confused td.text")) <= set(names)
    assert "Worst predictions" in browser.texts("main")[0]
    assert browser.fits_width(360)


def test_multi_dimensional_targets_get_confusion_matrices(tmp_path, browser):
    x = np.random.default_rng(0).normal(size=(150, 2))
    with (tmp_path / "data.csv").open("w", newline="") as file:
        rows = ([a, b, MARKUP[int(a > -1) + int(a > 1)], f"c{int(b * 5)}"] for a, b in x)
        csv.writer(file).writerows([["a", "b", "kind", "size"], *rows])
    options = {"targets": "kind,size", "overrides": {"method": "clusters"}}
    run = train(tmp_path / "data.csv", tmp_path / "run", **options)
    browser.open(tmp_path / "run" / "report.html")
    assert browser.texts(".confusion h3") == ["kind", "size"]
    assert set(browser.texts(".confusion:first-child th")) == set(MARKUP)
    counted = sum(int(text or 0) for text in browser.texts(".confusion .cell"))
    assert counted == 2 * run.summary["reported_rows"]


def test_a_run_without_held_out_rows_says_so(tmp_path, browser):
    train(write_tags(tmp_path / "few.jsonl", ["a", "b", "c"], 4), tmp_path / "run", overrides=DENSE)
    browser.open(tmp_path / "run" / "report.html")
    assert "too few rows" in browser.texts("main")[0]
    assert not browser.texts(".headlines")


def test_pictures_are_shown_only_on_request(tmp_path, browser, pictures, tiny):
    train(pictures, tmp_path / "plain", overrides=tiny)
    assert "<img" not in (tmp_path / "plain" / "report.html").read_text()
    train(pictures, tmp_path / "shown", overrides=tiny, thumbnails=True)
    browser.open(tmp_path / "shown" / "report.html")
    assert browser.value("[...document.images].map(image => image.naturalWidth)") == [80] * 12


def test_a_sweep_shows_its_heat_map_leaderboard_and_failures(tmp_path, browser):
    space = {"base.params.constant": [0, MARKUP[1]], "seed": [1, 2, 3]}
    fixed = {"method": "powerset", "base.kind": "sklearn.dummy.DummyClassifier"}
    fixed["base.params.strategy"] = "constant"  # fails with a constant that is no class
    data = write_tags(tmp_path / "data.jsonl", ["a", "b", "c"])
    trials = sweep(data, tmp_path / "out", space=space, overrides=fixed).leaderboard.trials
    browser.open(tmp_path / "out" / "report.html")
    scores = {t.changes["seed"]: t.score for t in trials if t.status == "finished"}
    expected = [text for seed in (1, 2, 3) for text in (f"{scores[seed]:.3f}", "failed")]
    assert browser.texts(".heat .cell") == expected
    assert browser.texts(".paged td:nth-child(2)") == ["0"] * 3 + [MARKUP[1]] * 3
    assert len(browser.texts(".card p b")) == 3
    assert not browser.texts("img")


@pytest.fixture
def tags():
    random = np.random.default_rng(0)
    scores = random.uniform(0.02, 1, (300, 5)).astype(np.float32)
    codes = (random.random(scores.shape) < scores**2).astype(int)
    return codes, scores


def test_calibration_agrees_with_scikit_learn_on_the_known_cells(tags):
    codes, scores = tags
    codes[::3, 1] = UNKNOWN
    predicted = measured(scores, codes).outcomes
    found, mean = calibration_curve(codes[codes >= 0], scores[codes >= 0], n_bins=10)
    np.testing.assert_allclose(mistakes.reliability(predicted)[:2], [mean, found], rtol=1e-5)


def test_the_examples_are_the_rows_of_highest_and_lowest_f1(tags):
    codes, scores = tags
    predicted = measured(scores, codes).outcomes
    f1 = f1_score(codes.T, scores.T > 0.5, average=None, zero_division=np.nan)
    ordered = np.sort(f1[np.isfinite(f1)])
    best, worst = mistakes.best_and_worst(predicted)
    np.testing.assert_allclose([f1[one.row] for one in worst], ordered[:6])
    np.testing.assert_allclose([f1[one.row] for one in best], ordered[::-1][:6])
    for one in best + worst:
        true = {output for verdict, output, _ in one.tags if verdict != "wrong"}
        assert true == set(np.flatnonzero(codes[one.row]))


def test_a_confusion_matrix_agrees_with_scikit_learn():
    random, schema = np.random.default_rng(0), Schema(("s", "t"), (("a", "b"), ("c", "d", "e")))
    true = np.column_stack([random.integers(2, size=90), random.integers(-1, 3, size=90)])
    predicted = np.column_stack([random.integers(2, size=90), random.integers(3, size=90)])
    scores = Targets.from_codes(schema, predicted).positives.toarray().astype(np.float32)
    grid = mistakes.confusion_matrices(measured(scores, true, schema).outcomes, Names(schema, {}))[
        1
    ]
    known = true[:, 1] != UNKNOWN
    cells = [[int(text or 0) for text, _ in line] for line in grid.cells]
    assert cells == confusion_matrix(true[known, 1], predicted[known, 1]).tolist()


def test_the_confused_pairs_are_those_that_a_loop_counts(tags):
    codes, scores = tags
    outcomes = measured(scores, codes).outcomes
    table = mistakes.confused_pairs(outcomes, Names(outcomes.truth.schema, {}))
    counted = Counter(
        (f"t{missed}", f"t{wrong}")
        for true, given in zip(codes == 1, scores > 0.5, strict=True)
        for missed in np.flatnonzero(true & ~given)
        for wrong in np.flatnonzero(given & ~true)
    )
    assert {(a, b): int(rows) for a, b, rows, _ in table.rows} == counted


def test_a_million_labels_make_a_small_table():
    schema = Schema(tuple(f"{'long name ' * 12}{n}" for n in range(1_000_000)))
    table = label_table(Names(schema, {}), np.arange(1_000_000), None, "")
    assert table.rows[0] == [schema.names[-1], "999999"]
    assert 1e6 < len(json.dumps(table.rows)) < 4e6


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.floats(0, 1e12), min_size=1, max_size=5), st.booleans())
def test_every_point_lies_inside_a_plot_with_few_ticks(values, whole):
    axis = Axis.linear("", max(values), whole)
    assert 2 <= len(axis.ticks) <= 6
    assert axis.high >= max(values) - 1e-6 * axis.high
    series = Series("line", [*values, 0], [*values, np.nan])
    path = Chart("", "", axis, axis, [series]).path(series)
    points = np.array(re.findall(r"[ML](\S+) ([^h]+)", path), float)
    assert len(points) == len(values)
    assert ((points >= [LEFT, TOP]) & (points <= [RIGHT, BOTTOM])).all()
