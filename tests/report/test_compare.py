import numpy as np
import pytest
from scipy import stats

from labelfleet import UserError, compare, train
from labelfleet.orchestrator.scoring.intervals import difference_interval, jackknife
from tests.pipeline.made_up import tagged, write_table
from tests.report.made_up import measured, scored_tags

KERNEL = {"overrides": {"method": "clusters"}}
X, Y = tagged(700)


def test_a_paired_interval_is_that_of_the_paired_t_test():
    random = np.random.default_rng(0)
    scores, tags = scored_tags(random, 1000, 8)
    old, new = (measured(scores, tags, threshold=cut) for cut in (0.5, 0.35))
    change = new.metrics["samples_f1"] - old.metrics["samples_f1"]
    left_out = (jackknife(one, np.arange(1000))["samples_f1"] for one in (new, old))
    test = stats.ttest_rel(new.outcomes.counts.row_f1, old.outcomes.counts.row_f1)
    expected = list(test.confidence_interval())
    assert difference_interval(change, *left_out) == pytest.approx(expected, abs=3e-4)


def test_runs_with_other_labels_and_rows_are_compared_on_new_rows_and_all_labels(tmp_path):
    fewer = Y[:200] & (np.arange(8) != 1)
    a = train(write_table(tmp_path / "a.csv", X[:200], fewer), tmp_path / "a", **KERNEL)
    b = train(write_table(tmp_path / "b.csv", X[100:300], Y[100:300]), tmp_path / "b", **KERNEL)
    found = compare([a, tmp_path / "b", a], write_table(tmp_path / "all.csv", X, Y))
    assert (found.rows, found.trained_rows) == (400, 300)
    test = write_table(tmp_path / "new.csv", X[300:], Y[300:])
    old, new = a.evaluate(test).metrics, b.evaluate(test).metrics
    better, same = found.comparisons
    assert better.differences == pytest.approx({name: new[name] - old[name] for name in old})
    assert better.verdicts["samples_f1"] == "better"
    assert "beyond chance" in found.to_json()["comparisons"][0]["verdict"]
    assert (better.gained[0]["label"], better.gained[0]["f1_before"]) == ("t1", 0)
    assert set(same.verdicts.values()) == {"within chance"} and not same.gained + same.lost
    with pytest.raises(UserError, match="trained on all 200 rows"):
        compare([a, b], tmp_path / "b.csv")


def test_classes_are_compared_on_the_targets_that_all_runs_predict(tmp_path):
    rows = [
        {"a": a, "b": b, "size": "sml"[(a > -0.5) + (a > 0.5)], "side": "lr"[b > 0]}
        for a, b in X[:, :2].tolist()
    ]
    both = train(rows[:200], tmp_path / "a", targets="size,side", **KERNEL)
    blind = train(rows[:200], tmp_path / "b", targets="size", features="b", **KERNEL)
    found = compare([both, blind], rows[200:])
    accuracies = [run.evaluate(rows[200:]).details["size"]["accuracy"] for run in (both, blind)]
    assert [one["metrics"]["hamming_score"] for one in found.runs] == pytest.approx(accuracies)
    assert found.comparisons[0].verdicts["hamming_score"] == "worse"
    assert {one["label"] for one in found.comparisons[0].lost} == {f"size: {c}" for c in "sml"}
    tags = train(write_table(tmp_path / "a.csv", X[:50], Y[:50]), tmp_path / "c", **KERNEL)
    with pytest.raises(UserError, match="predicts tags"):
        compare([both, tags], rows)
    with pytest.raises(UserError, match="at least two"):
        compare([both], rows)
