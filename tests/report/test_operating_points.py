import re
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from sklearn.metrics import precision_recall_curve, precision_score, recall_score

from labelfleet import UserError, load, train
from labelfleet.orchestrator.scoring.decisions import Rule
from labelfleet.orchestrator.scoring.operating_points import Curve
from labelfleet.workers.targets import UNKNOWN, Targets
from tests.pipeline.made_up import tagged, write_table
from tests.report.made_up import scored_tags, tag_schema

KERNEL = {"overrides": {"method": "clusters"}}


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_the_curve_agrees_with_scikit_learn_on_the_known_cells(form):
    scores, tags = scored_tags(np.random.default_rng(0), 500, 8)
    codes, schema = tags.astype(int), tag_schema(8)
    codes[::3, 1] = UNKNOWN
    curve = Curve.of(form(scores), Targets.from_codes(schema, codes), Rule(), schema)
    precision, recall, cuts = precision_recall_curve(codes[codes >= 0], scores[codes >= 0])
    places = np.searchsorted(cuts, np.float32(curve.thresholds))
    np.testing.assert_allclose([curve.precision, curve.recall], [precision[places], recall[places]])
    most = recall[precision >= 0.8].max()
    assert most - 0.01 <= curve.recall[curve.for_precision(0.8)] <= most
    assert curve.recall[curve.for_recall(1)] == 1


@pytest.fixture(scope="module")
def tags(tmp_path_factory):
    folder, (x, y) = tmp_path_factory.mktemp("tags"), tagged(3000, noise=1)
    train(write_table(folder / "a.csv", x[:800], y[:800]), folder / "run", **KERNEL)
    return load(folder / "run"), write_table(folder / "b.csv", x[800:], y[800:]), y[800:]


def test_a_demand_holds_on_new_rows(tags):
    run, test, _ = tags
    for key, figure in [("min_precision", "micro_precision"), ("min_recall", "micro_recall")]:
        assert run.evaluate(test, **{key: 0.75}).to_json()[figure] == pytest.approx(0.75, abs=0.05)


def test_a_threshold_gives_the_tags_that_score_at_least_that(tags):
    run, test, truth = tags
    given = run.predict_proba(test) >= 0.3
    found = run.evaluate(test, threshold=0.3).operating_point
    assert found["micro_precision"] == precision_score(truth, given, average="micro")
    assert found["micro_recall"] == recall_score(truth, given, average="micro")
    labels = [{run.labels[label] for label in np.flatnonzero(row)} for row in given]
    assert list(map(set, run.predict(test, threshold=0.3).labels)) == labels
    assert found["answered"] == given.any(1).mean()


def test_an_unreachable_demand_is_refused_with_the_best_that_works(tags):
    run, test, _ = tags
    with pytest.raises(UserError, match="The best is --min-precision") as refusal:
        run.evaluate(test, min_precision=1)
    best = float(re.search(r"best is --min-precision ([\d.]+)", str(refusal.value))[1])
    assert run.evaluate(test, min_precision=best).operating_point["micro_precision"] > 0.8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_precision": 85}, "from 0 to 1"),
        ({"threshold": float("nan")}, "from 0 to 1"),
        ({"top_k": 2, "min_recall": 0.5}, "--top-k or --min-recall, not both"),
    ],
)
def test_a_bad_demand_is_refused_before_the_file_is_read(tags, options, message):
    with pytest.raises(UserError, match=message):
        tags[0].evaluate("missing.csv", **options)


def test_a_run_of_format_1_says_how_to_get_a_curve():
    old = load(Path(__file__).parents[1] / "pipeline" / "format_1" / "kernel")
    with pytest.raises(UserError, match="Train it again"):
        old.evaluate("missing.csv", min_precision=0.8)


def test_unsure_classes_are_left_blank(tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=(2400, 2))
    noisy = x + 0.7 * random.normal(size=x.shape)
    rows = [
        {"a": a, "b": b, "size": "sml"[int(c > -0.5) + int(c > 0.5)], "side": "lr"[int(d > 0)]}
        for (a, b), (c, d) in zip(x.tolist(), noisy, strict=True)
    ]
    run = train(rows[:800], tmp_path / "run", targets="size,side", **KERNEL)
    found = run.evaluate(rows[800:], min_precision=0.85, report=tmp_path / "page.html")
    assert "(blank)" in (tmp_path / "page.html").read_text()
    assert found.operating_point["micro_precision"] == pytest.approx(0.85, abs=0.04)
    sure = [scores.max(1) >= 0.7 for scores in run.predict_proba(rows[800:])]
    assert run.evaluate(rows[800:], threshold=0.7).operating_point["answered"] == np.mean(sure)
    table = run.predict(rows[800:], threshold=0.7).to_pandas()
    assert table[["size", "side"]].notna().to_numpy().T.tolist() == np.array(sure).tolist()
