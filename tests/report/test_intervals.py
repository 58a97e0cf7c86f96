import numpy as np
import pytest
from scipy import stats

from labelfleet import cross_validate, load, train
from labelfleet.orchestrator.scoring.intervals import Spread, intervals, jackknife
from labelfleet.workers.targets import UNKNOWN, Schema
from tests.pipeline.made_up import tagged, write_table
from tests.report.made_up import measured, scored_tags


@pytest.mark.parametrize("classes", [False, True])
@pytest.mark.parametrize("group", [1, 4])
def test_one_pass_agrees_with_measuring_again_without_each_group(group, classes):
    random, schema = np.random.default_rng(0), None
    scores, tags = scored_tags(random, 80, 6)
    codes = tags.astype(int)
    if classes:
        schema = Schema(("s", "t"), (tuple("abc"), tuple("def")))
        codes = (scores + random.random(scores.shape)).reshape(80, 2, 3).argmax(2)
    codes[random.random(codes.shape) < 0.1] = UNKNOWN
    groups = np.arange(80) // group
    again = [measured(scores[groups != g], codes[groups != g], schema) for g in np.unique(groups)]
    for name, found in jackknife(measured(scores, codes, schema), groups).items():
        expected = np.array([one.metrics[name] for one in again])
        if name in ("auroc", "map"):  # the effects of false cells are approximate
            assert found.std() == pytest.approx(expected.std(), rel=0.15)
            assert np.corrcoef(found, expected)[0, 1] > 0.95, name
        else:
            np.testing.assert_allclose(found, expected, err_msg=name)


@pytest.mark.parametrize("group", [1, 5])
def test_intervals_hold_the_true_figure_in_90_to_98_percent_of_samples(group):
    random = np.random.default_rng(0)
    true = measured(*scored_tags(random, 100_000, 12)).metrics
    covered = []
    for _ in range(400):
        found = measured(*scored_tags(random, 150 * group, 12, group))
        ranges = intervals(found.metrics, jackknife(found, np.arange(150 * group) // group))
        covered.append([low <= true[name] <= high for name, (low, high) in ranges.items()])
    shares = dict(zip(true, np.mean(covered, 0), strict=True))
    assert not {name: share for name, share in shares.items() if not 0.9 <= share <= 0.98}


@pytest.mark.parametrize("right", [0, 60, 200])
def test_a_plain_share_gets_wilsons_interval(right):
    rows = np.arange(200) < right
    found = Spread.of((right - rows) / 199).around_share(right / 200)
    expected = stats.binomtest(right, 200).proportion_ci(method="wilson")
    assert found == pytest.approx(list(expected), abs=0.002)


def test_train_evaluate_and_cv_give_intervals_that_respect_groups(tmp_path):
    x, y = tagged(200, noise=1)
    shop, kernel = np.arange(400) // 4, {"overrides": {"method": "clusters"}}
    data = write_table(tmp_path / "a.csv", x[:100], y[:100])
    train(data, tmp_path / "run", **kernel)
    run, folds = load(tmp_path / "run"), cross_validate(data, folds=3, **kernel)
    alone = run.evaluate(write_table(tmp_path / "b.csv", x[100:], y[100:]))
    for metrics, ranges in [(run.metrics, run.intervals), (folds, folds["intervals"])]:
        assert ranges.keys() == alone.metrics.keys() == alone.to_json()["intervals"].keys()
        assert all(0 <= low <= metrics[name] <= high <= 1 for name, (low, high) in ranges.items())
    near = x[100:][shop] + np.random.default_rng(0).normal(0, 1e-4, (400, 12))
    repeated = write_table(tmp_path / "c.csv", near, y[100:][shop], shop=shop)
    grouped = run.evaluate(repeated, group="shop")
    assert grouped.intervals["micro_f1"] == pytest.approx(alone.intervals["micro_f1"], abs=0.003)
