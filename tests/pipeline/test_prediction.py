"""`predict` on inputs of several parts, and on data with one class a row."""

import numpy as np
import pytest

from labelfleet import cross_validate, train
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.pipeline.fitted import Fitted
from labelfleet.orchestrator.workflows import prediction, prediction_parts
from labelfleet.orchestrator.workflows.options import OutputOptions, PredictOptions
from tests.pipeline.made_up import tagged, write_table

QUICK = {"method": "binary_relevance"}


def write(run, data, out, **options):
    groups = (OutputOptions(str(out)), PredictOptions(**options), DataOptions(), Resources("local"))
    prediction.predict_to_file(run, [data], *groups)
    return out.read_text()


@pytest.mark.parametrize("change", ["nothing", "top_k", "rows"])
def test_an_interrupted_prediction_resumes_unless_something_changed(tmp_path, monkeypatch, change):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    monkeypatch.setattr(prediction, "ROWS_A_SLOT", 50)
    monkeypatch.setattr(prediction_parts, "FEWEST_ROWS", 0)
    x, y = tagged(220)
    data, scored, plain = write_table(tmp_path / "a.csv", x, y), [], Fitted.scores
    run = train(data, tmp_path / "run", overrides=QUICK)

    def counting(self, block, device):
        scored.append(block.shape[0])
        if scored == [50] * 4 and failing:
            raise KeyboardInterrupt
        return plain(self, block, device)

    monkeypatch.setattr(Fitted, "scores", counting)
    with pytest.raises(KeyboardInterrupt):
        failing = True
        write(run, data, tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()
    failing, options = False, {"top_k": 2} if change == "top_k" else {}
    if change == "rows":
        write_table(data, -x, y)
    scored.clear()
    resumed = write(run, data, tmp_path / "out.csv", **options)
    assert sum(scored) == (70 if change == "nothing" else 220)
    assert resumed == write(run, data, tmp_path / "whole.csv", **options)
    assert not list(tmp_path.glob("*.unfinished"))


@pytest.mark.parametrize("settings", [QUICK, {"method": "clusters"}, {"method": "ecc"}])
def test_data_with_one_class_on_every_row_gets_exactly_one(tmp_path, settings):
    x, _ = tagged(400, width=6)
    y = np.eye(4, dtype=bool)[(x[:, :4] + np.random.default_rng(0).normal(size=(400, 4))).argmax(1)]
    data = write_table(tmp_path / "a.csv", x[:200], y[:200])
    run = train(data, tmp_path / "run", overrides=settings)
    new = write_table(tmp_path / "b.csv", x[200:], y[200:])
    likeliest = [[run.labels[column]] for column in run.predict_proba(new).argmax(1)]
    assert run.predict(new).labels == likeliest
    assert all(len(labels) == 2 for labels in run.predict(new, top_k=2).labels)
    for metrics in (run.metrics, cross_validate(data, folds=2, overrides=settings)):
        assert metrics["samples_f1"] == pytest.approx(metrics["p_at_1"])


def test_data_with_one_class_or_none_never_gets_several(tmp_path):
    x, _ = tagged(400, width=6)
    y = np.eye(5, dtype=bool)[x[:, :5].argmax(1)][:, :4]
    run = train(write_table(tmp_path / "a.csv", x, y), tmp_path / "run", overrides=QUICK)
    new = write_table(tmp_path / "b.csv", *tagged(300, width=6, seed=1))
    assert set(map(len, run.predict(new).labels)) == {0, 1}
