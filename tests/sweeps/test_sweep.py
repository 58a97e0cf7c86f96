import csv
import json
import subprocess
import sys

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from labelfleet import load, sweep, train
from labelfleet.orchestrator.features.images import backbones as featurizer
from labelfleet.orchestrator.workflows.sweeps import trial as trials
from labelfleet.orchestrator.workflows.sweeps.study import Study
from labelfleet.workers.errors import UserError

CHAINS = {"recipe": "ecc", "space": {"chains.count": [1, 3], "chains.col_rate": [0.2, 1.0]}}
TREE = {"method": "powerset", "base.kind": "sklearn.tree.DecisionTreeClassifier"}

# It fails only once it is fitted, unless its constant is one of the classes.
DUMMY = TREE | {"base.kind": "sklearn.dummy.DummyClassifier", "base.params.strategy": "constant"}


def read_csv(folder):
    with (folder / "trials.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def fits(monkeypatch):
    """The recipe and the fitted model of each fit that a trial makes."""
    made, fit = [], trials.fit_trial

    def recording(recipe, *rest):
        made.append((recipe, (yield from fit(recipe, *rest))))
        return made[-1][1]

    monkeypatch.setattr(trials, "fit_trial", recording)
    return made


def test_the_default_sweep_runs_the_backbone_once(tmp_path, monkeypatch, pictures, tiny, fits):
    seen, extract = [], featurizer.extract

    def counting(extractor, weights, images, blocks, compiled, *, device):
        seen.extend(images)
        return extract(extractor, weights, images, blocks, compiled, device=device)

    monkeypatch.setattr(featurizer, "extract", counting)
    overrides = tiny | {"head.epochs": 2, "head.hidden": 16}
    sweep(pictures, tmp_path / "out", overrides=overrides, engine="local")
    assert len(seen) == 90
    rows = read_csv(tmp_path / "out")
    cells = {(row["recipe"], row["pooling.window"], row["head.loss"]) for row in rows}
    losses = ("bce", "propensity", "asymmetric")
    grid = {("", window, loss) for window in ("8", "16", "32", "64") for loss in losses}
    assert cells == grid | {("default", "", "")}
    assert sorted(recipe.head_kind for recipe, _ in fits) == ["conv"] * 12 + ["kernel"]
    assert len({(f.held_out.rows.tobytes(), f.held_out.reported.tobytes()) for _, f in fits}) == 1
    assert len(load(tmp_path / "out" / "best").predict(pictures.with_name("test.csv"))) == 30


def test_the_default_sweep_of_a_table_of_classes_keeps_valid_rows_apart(tmp_path):
    x = np.random.default_rng(0).normal(size=(150, 2))
    rows = np.hstack([x, np.digitize(x, [-0.5, 0.5])])
    for name, part in (("train.csv", rows[:90]), ("valid.csv", rows[90:])):
        np.savetxt(tmp_path / name, part, "%g", ",", header="x,y,s,t", comments="")
    options = {"valid": tmp_path / "valid.csv", "targets": "s,t", "engine": "local"}
    result = sweep(tmp_path / "train.csv", tmp_path / "out", **options)
    assert {row["head.hidden"] for row in read_csv(tmp_path / "out")} == {"", "128", "512"}
    assert result.tuning_rows + result.best.summary["reported_rows"] == 60
    assert result.best.fitted.training_rows == 90
    assert result.best.metrics["hamming_score"] > 0.8


def test_the_winner_is_kept_as_a_run_and_as_a_recipe(tmp_path, table):
    result = sweep(table, tmp_path / "out", **CHAINS)
    rows, winner = read_csv(tmp_path / "out"), result.leaderboard.trials[0]
    scores = [float(row["tuning_samples_f1"]) for row in rows]
    assert scores == sorted(scores, reverse=True)
    assert winner.changes["chains.col_rate"] == 1.0  # a chain with one feature knows one tag
    assert result.best.metrics["samples_f1"] == pytest.approx(winner.reported)
    assert load(tmp_path / "out" / "best").evaluate(table).metrics["samples_f1"] > 0.9
    again = train(table, tmp_path / "again", recipe=tmp_path / "out" / "best.yaml")
    assert again.recipe.model_dump() == result.best.recipe.model_dump()


def test_trials_are_ranked_on_other_rows_than_the_reported_ones(tmp_path, fits):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(90, 4)), random.integers(2, size=(90, 2))
    np.savetxt(tmp_path / "d.csv", np.hstack([x, y]), "%g", ",", header="w,x,y,z,a,b", comments="")
    overrides = TREE | {"base.params.splitter": "random"}
    options = {"space": {"seed": range(8)}, "optimize": "auroc", "targets": "a,b"}
    result = sweep(tmp_path / "d.csv", tmp_path / "out", overrides=overrides, **options)
    tuning, reported = {}, {}
    for recipe, fitted in fits:
        held = fitted.held_out
        for figures, rows in ((tuning, ~held.reported), (reported, held.reported)):
            figures[recipe.seed] = roc_auc_score(y[held.rows[rows]], held.scores[rows])
    winner = max(tuning, key=tuning.get)
    assert winner != max(reported, key=reported.get)  # the labels are noise
    assert result.best.recipe.seed == winner
    assert result.leaderboard.trials[0].score == pytest.approx(tuning[winner])
    assert result.best.metrics["auroc"] == pytest.approx(reported[winner])


def test_leaving_out_hard_labels_does_not_win(tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=(200, 2))
    rows = np.column_stack([x, x[:, 0] > -1, x[:, 1] + random.normal(size=200) > 0.7])
    np.savetxt(tmp_path / "d.csv", rows, "%g", ",", header="x,y,easy,hard", comments="")
    options = {"space": {"labels.min_count": [0, 100]}, "recipe": "ecc", "optimize": "macro_f1"}
    result = sweep(tmp_path / "d.csv", tmp_path / "out", targets="easy,hard", **options)
    assert result.best.labels == ("easy", "hard")


@pytest.mark.parametrize("pack", [1, 2])
def test_training_by_epoch_learns_what_a_whole_fit_does(tmp_path, table, monkeypatch, fits, pack):
    overrides = {"head.kind": "dense", "head.hidden": 16, "head.learning_rate": 0.1}
    overrides |= {"clusters.strategy": "redundant", "clusters.count": 3, "clusters.pack": pack}
    options = {"space": {"seed": [1, 2]}, "overrides": overrides, "optimize": "auroc"}
    by_epoch = sweep(table, tmp_path / "epochs", **options).leaderboard.trials
    monkeypatch.setattr(trials, "MOST_WEIGHTS_SIDE_BY_SIDE", 0)
    whole = sweep(table, tmp_path / "whole", **options).leaderboard.trials
    for ours, theirs in zip(by_epoch, whole, strict=True):
        assert len(ours.curve) >= 5 and not theirs.curve
        assert ours.curve[-1] == pytest.approx(ours.score, abs=0.01)
    for (_, ours), (_, theirs) in zip(fits[:2], fits[2:], strict=True):
        np.testing.assert_allclose(ours.held_out.scores, theirs.held_out.scores, atol=1e-5)


def interrupt_after(monkeypatch, last):
    report = Study.report

    def interrupting(study, number, result):
        report(study, number, result)
        if number == last:
            raise KeyboardInterrupt

    monkeypatch.setattr(Study, "report", interrupting)


@pytest.mark.parametrize(
    "other", [{"space": {"chains.count": [2]}}, {"seed": 1}, {"search": "random"}]
)
def test_an_interrupted_sweep_is_replaced_only_with_overwrite(tmp_path, monkeypatch, table, other):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after(patch, 1)
        sweep(table, tmp_path / "out", **CHAINS)
    before = set((tmp_path / "out" / "trials").iterdir())
    with pytest.raises(UserError, match=r"2 trials of an unfinished sweep.*--overwrite"):
        sweep(table, tmp_path / "out", **CHAINS | other)
    assert set((tmp_path / "out" / "trials").iterdir()) == before
    sweep(table, tmp_path / "out", trials=1, overwrite=True, **CHAINS | other)
    assert not before & set((tmp_path / "out" / "trials").iterdir())


def test_an_interrupted_sweep_resumes(tmp_path, monkeypatch, table, fits):
    whole = sweep(table, tmp_path / "whole", **CHAINS).leaderboard.trials
    interrupt_after(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        sweep(table, tmp_path / "out", **CHAINS)
    fits.clear()
    resumed = sweep(table, tmp_path / "out", **CHAINS).leaderboard.trials
    assert len(fits) == 1
    assert [(t.changes, t.score) for t in resumed] == [(t.changes, t.score) for t in whole]


def test_budgets_end_a_sweep_and_overwrite_extends_it(tmp_path, table, fits):
    out = tmp_path / "out"
    assert len(sweep(table, out, time_budget=1e-6, **CHAINS).leaderboard.trials) == 1
    with pytest.raises(UserError, match="--overwrite"):
        sweep(table, out, **CHAINS)
    assert len(sweep(table, out, trials=3, overwrite=True, **CHAINS).leaderboard.trials) == 3
    assert len(fits) == 3
    changed = tmp_path / "changed.csv"
    changed.write_text(table.read_text().replace("a;b;c", "a", 1))
    sweep(changed, out, trials=2, overwrite=True, **CHAINS)
    assert len(fits) == 5
    assert len(list((out / "trials").iterdir())) == 2


def test_other_files_and_finished_sweeps_are_not_lost(tmp_path, table):
    (tmp_path / "mine").mkdir()
    for name in ("trials.csv", "sweep.json"):
        (tmp_path / "mine" / name).write_text("mine")
    with pytest.raises(UserError, match="holds other files"):
        sweep(table, tmp_path / "mine", overwrite=True, **CHAINS)
    sweep(table, tmp_path / "out", trials=1, **CHAINS)
    before = read_csv(tmp_path / "out")
    failing = {"space": {"base.params.constant": [99]}, "overrides": DUMMY}
    with pytest.raises(UserError, match="No trial succeeded"):
        sweep(table, tmp_path / "out", overwrite=True, **failing)
    assert read_csv(tmp_path / "out") == before


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_base_model_that_returns_nan_is_a_failed_trial(tmp_path):
    """Without smoothing, naive Bayes divides by the zero variance of `w` within a class."""
    random = np.random.default_rng(0)
    x, y = random.normal(size=120), random.integers(2, size=(120, 2))
    rows = np.column_stack([x, y[:, 0] * random.normal(size=120), y])
    np.savetxt(tmp_path / "d.csv", rows, "%g", ",", header="x,w,a,b", comments="")
    overrides = {"method": "binary_relevance", "base.kind": "sklearn.naive_bayes.GaussianNB"}
    options = {"space": {"base.params.var_smoothing": [0.0, 0.1]}, "overrides": overrides}
    found = sweep(tmp_path / "d.csv", tmp_path / "out", targets="a,b", **options).leaderboard.trials
    statuses = {one.changes["base.params.var_smoothing"]: one.status for one in found}
    assert statuses == {0.0: "failed", 0.1: "finished"}


def test_a_space_whose_trials_all_failed_can_be_mended_in_place(tmp_path, table):
    with pytest.raises(UserError, match="No trial succeeded"):
        sweep(table, tmp_path / "out", space={"base.params.constant": [99]}, overrides=DUMMY)
    assert sweep(table, tmp_path / "out", trials=1, **CHAINS).leaderboard.trials[0].score


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"track": "wandb"}, "tensorboard or mlflow"),
        ({"track": "tensorboard", "engine": "local"}, "leave out --engine local"),
    ],
)
def test_tracking_that_cannot_work_is_refused(tmp_path, table, options, message):
    with pytest.raises(UserError, match=message):
        sweep(table, tmp_path / "out", **CHAINS | options)


def test_too_few_rows_and_keys_for_images_are_refused(tmp_path, table):
    (tmp_path / "few.csv").write_text("x,labels\n0.5,a\n1.5,a;b\n2.5,b\n")
    with pytest.raises(UserError, match="too few rows"):
        sweep(tmp_path / "few.csv", tmp_path / "out", **CHAINS)
    with pytest.raises(UserError, match="no effect on a table"):
        sweep(table, tmp_path / "out", space={"features.size": [32, 64]})
    with pytest.raises(UserError, match="--space"):
        sweep(table, tmp_path / "out", recipe="ecc")


@pytest.mark.parametrize("constants", [[0, "=1+1"], ["=1+1"]])
def test_the_command_lists_failures_and_fails_if_all_do(tmp_path, table, constants):
    (tmp_path / "space.yaml").write_text(json.dumps(DUMMY | {"base.params.constant": constants}))
    command = ["sweep", table, "--out", tmp_path / "out", "--space", tmp_path / "space.yaml"]
    done = subprocess.run(
        [sys.executable, "-m", "labelfleet", *command], capture_output=True, text=True
    )
    assert done.returncode == (0 if 0 in constants else 2), done.stderr
    assert "constant==1+1: " in (done.stdout or done.stderr)
    assert "Traceback" not in done.stderr
    failed = read_csv(tmp_path / "out")[-1]
    assert (failed["status"], failed["base.params.constant"]) == ("failed", "'=1+1")
    assert "constant" in failed["error"]
