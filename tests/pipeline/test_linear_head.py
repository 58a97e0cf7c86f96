import os
import subprocess
import sys

import numpy as np
import pytest
from scipy import optimize, sparse
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics import roc_auc_score
from sklearn.svm import LinearSVC

import labelfleet
from benchmarks.generated import documents
from labelfleet.orchestrator.config.loading import load_recipe
from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.methods.candidates import LINEAR, heads
from labelfleet.orchestrator.pipeline import fitting
from labelfleet.orchestrator.pipeline.splitting import make_split
from labelfleet.orchestrator.scoring.ranking import marked, top_k
from labelfleet.workers.errors import UserError
from labelfleet.workers.heads.linear import index, training
from labelfleet.workers.heads.linear.scaling import scale, squared_lengths
from labelfleet.workers.targets import Schema, Targets
from tests.pipeline.made_up import as_tags, fit, tagged

HEAD = {"head.kind": "linear"}
ROUTED = HEAD | {"clusters.routing": True}
EXACT = (training.POSITIVES_ONLY, *[training.Round(-1.0, 100, 1e-5)] * 8)


def solved(x, y, blanks=None, **settings):
    blanks = sparse.csr_array(y.shape if blanks is None else blanks)
    cells = (sparse.csr_array(y.T), sparse.csr_array(blanks.T))
    task = training.Task(x, squared_lengths(x), *cells, [np.ones(x.shape[0], bool)])
    [weights] = training.fit_labels(training.Svm(**settings), task)
    return weights.values.toarray(), weights.biases


def weights_of(model):
    """(labels, the features that it reads) from a model without a router."""
    [member] = model.members
    found = np.zeros((model.schema.n_outputs, len(member.shared.arrays["factor"])))
    for own in (unit.arrays for unit in member.models):
        features = np.repeat(own["features"], np.diff(own["weight_starts"]))
        found[member.learned[own["outputs"][own["labels"]]], features] = own["weights"]
    return found * index.WEIGHT_STEP


def precision(model, x, y, k=1):
    return marked(y.astype(bool), top_k(model.scores(x), k)).mean()


@pytest.mark.parametrize("is_sparse", [True, False])
def test_the_optimum_is_that_of_linear_svc_on_the_known_rows(is_sparse):
    x, y = tagged(300, 30, 70)
    x = sparse.csr_array((np.maximum(x - 0.5, 0) if is_sparse else x) / 5)
    blanks = (np.random.default_rng(0).random(y.shape) < 0.2) & ~y
    settings = {"prior_bias": 0, "bias_rate": 1, "smallest_weight": 0, "rounds": EXACT}
    weights, biases = solved(x, y, blanks, cost=2, **settings)
    for label in (0, 33, 69):
        known = ~blanks[:, label]
        theirs = LinearSVC(C=2, tol=1e-8, max_iter=10**5).fit(x[known], y[known, label])
        assert weights[label] == pytest.approx(theirs.coef_[0], abs=1e-3)
        assert biases[label] == pytest.approx(theirs.intercept_[0], abs=1e-3)


def test_three_rounds_of_mining_come_close_to_the_optimum_of_all_rows():
    x, y = documents(1000, 80, 600)
    y = y.toarray() > 0
    weights, biases = solved(x, y, smallest_weight=0)

    def loss(point, signs):
        slack = np.maximum(0, 1 - signs * (x @ point[1:] + point[0]))
        value = point[1:] @ point[1:] / 2 + (point[0] + 1) ** 2 / 0.2 + slack @ slack
        pull = -2 * signs * slack
        return value, np.append((point[0] + 1) / 0.1 + pull.sum(), point[1:] + pull @ x)

    for label in range(0, 80, 16):
        signs, point = 2.0 * y[:, label] - 1, np.append(biases[label], weights[label])
        best = optimize.minimize(loss, 0.0 * point, (signs,), "L-BFGS-B", jac=True)
        assert best.fun <= loss(point.astype(float), signs)[0] < 1.1 * best.fun


@pytest.mark.parametrize("rows", [1, 200])
def test_the_index_gives_the_best_of_the_plain_product(rows):
    x = documents(200, 40, 3000)[0][:rows]
    random = np.random.default_rng(0)
    values = sparse.random_array((50, 3000), density=0.3, rng=random, format="csr") * 512
    values.data = values.data.round() / 512
    weights = training.Weights(values, random.normal(size=50).astype(np.float32))
    built = index.build_index([(weights, np.arange(50), np.arange(3000))])
    expected = (x @ values.T).toarray() + weights.biases
    assert index.best_margins([built], x, 50)[0] == pytest.approx(expected, abs=1e-4)
    assert (np.sort(index.best_margins([built], x, 7)[1]) == np.sort(top_k(expected, 7))).all()
    with pytest.raises(IndexError):
        index.best_margins([built | {"labels": built["labels"] + 1000}], x, 7)


def test_scores_are_calibrated_and_alike_under_any_partition():
    x, y = documents(4000, 120, 2000)
    model = fit(x[:3000], as_tags(y[:3000]), HEAD)
    scores, truth = model.scores(x[3000:]), y[3000:].toarray()
    for low, high in ((0.05, 0.3), (0.3, 0.7), (0.7, 1)):
        own = (scores > low) & (scores <= high)
        assert truth[own].mean() == pytest.approx(scores[own].mean(), abs=0.06)
    settings = HEAD | {"clusters.strategy": "redundant", "clusters.count": 7}
    parted = fit(x[:3000], as_tags(y[:3000]), settings, LocalEngine(cores=2))
    assert parted.scores(x[3000:]) == pytest.approx(scores, abs=1e-5)


@pytest.mark.parametrize("routing", [False, True])
def test_held_out_answers_reach_no_held_out_score(routing):
    x, y = documents(600, 80, 800)
    split = make_split(as_tags(y), np.arange(600), seed=0)
    y = y.toarray()[:, y[split.fold < 0].sum(0) > 0] > 0
    changed = y.copy()
    changed[split.reported] = y[np.flatnonzero(split.reported)[::-1]]
    settings = HEAD | {"clusters.routing": routing}
    first, second = (fit(x, as_tags(one), settings, rows=split) for one in (y, changed))
    np.testing.assert_array_equal(first.held_out.scores, second.held_out.scores)


@pytest.mark.parametrize("rows", [40, 150])
def test_validation_is_at_chance_on_noise(rows):
    areas = []
    for seed in range(12):
        random = np.random.default_rng(seed)
        y = random.random((rows, 10)) < 0.3
        held = fit(random.normal(size=(rows, 8)), as_tags(y), HEAD | {"seed": seed}).held_out
        areas.append(roc_auc_score(y[held.rows], held.scores))
    assert np.mean(areas) == pytest.approx(0.5, abs=0.04)


def test_no_weights_copy_a_row_or_name_a_rare_feature():
    x, y = documents(500, 40, 400)
    x, y = x.toarray(), np.pad(y.toarray(), ((0, 0), (0, 2)))
    x[:, 399], x[7, 399] = 0, 0.5
    x[20:26] = x[20]
    y[7, 40] = y[20:26, 41] = 1  # one row, and six copies of one
    model = fit(sparse.csr_array(x), as_tags(y), HEAD)
    weights = weights_of(model)
    rows = scale(model.members[0].shared.arrays, x)
    assert not weights[:, 399].any()
    for row, label in ((7, 40), (20, 41)):
        assert 0 < np.count_nonzero(weights[label]) <= np.ceil(rows[[row]].nnz / 4)
        assert model.scores(x)[:, label].argmax() == row


def test_classes_and_dense_features():
    x, y = tagged(900, noise=0.1)
    codes = np.stack([x[:, :3].argmax(1), y[:, 0]], 1)
    targets = Targets.from_codes(Schema(("a", "b"), (("x", "y", "z"), ("no", "yes"))), codes)
    model = fit(x[:700] * 1e6 + 1e9, targets.take(slice(700)), HEAD)
    scores = model.scores(x[700:] * 1e6 + 1e9)
    assert scores.sum(1) == pytest.approx(2, abs=1e-5)
    assert model.decide(scores)[targets.take(slice(700, None)).positives.nonzero()].mean() > 0.9


@pytest.mark.parametrize("is_sparse", [True, False])
def test_routing_keeps_the_precision_and_scores_few_labels(is_sparse):
    x, y = documents(5000, 1600, 8000)
    if not is_sparse:
        x = (x @ np.random.default_rng(0).normal(size=(8000, 128))).astype(np.float32)
    flat, routed = (
        fit(x[:4500], as_tags(y[:4500]), HEAD | {"clusters.routing": routing})
        for routing in (False, True)
    )
    assert "router.weights" in routed.members[0].models[0].arrays
    assert precision(routed, x[4500:], y[4500:]) > precision(flat, x[4500:], y[4500:]) - 0.03 > 0.05
    scores = routed.scores(x[4500:])
    assert scores.shape == (500, 1600) and scores.has_canonical_format and scores.nnz <= 500 * 100
    assert routed.scores(x[4999:]).toarray() == pytest.approx(scores[-1:].toarray(), abs=1e-5)


def test_auto_goes_by_shape_and_by_the_keys_that_are_set():
    few, many = (as_tags(sparse.csr_array((9000, labels))) for labels in (100, 50_000))

    def tried(targets, width, is_sparse, recipe="default", **head):
        found = heads(load_recipe(recipe, {"head": head}), targets, width, is_sparse)
        return ["linear" if changes == LINEAR else "kernel" for changes in found]

    assert tried(few, 2000, False) == tried(few, 10**5, True, gamma=2) == ["kernel"]
    assert tried(few, 2000, True) == tried(few, 500, True, "fast") == ["kernel", "linear"]
    assert tried(few, 10**5, True) == tried(few, 2000, True, "fast") == ["linear"]
    assert tried(many, 2000, False) == tried(few, 20, False, cost=1) == ["linear"]
    with pytest.raises(UserError, match="different heads"):
        load_recipe("default", {"head.gamma": 1, "head.cost": 1})


def test_validation_picks_the_head_that_suits_the_data():
    x, y = documents(1000, 80, 3000)
    assert fit(x, as_tags(y)).members[0].changes == LINEAR
    bits = np.random.default_rng(0).random((600, 8)) < 0.5
    model = fit(sparse.csr_array(bits, dtype=np.float32), as_tags(bits[:, :4] ^ bits[:, 4:]))
    assert model.members[0].changes == {}


def test_an_interrupted_run_resumes_and_predicts_without_torch(tmp_path, monkeypatch):
    x, y = documents(1500, 1600, 20_000)
    data, run = str(tmp_path / "train.txt"), tmp_path / "run"
    dump_svmlight_file(x, y, data, multilabel=True)
    whole = labelfleet.train(data, tmp_path / "whole", overrides=ROUTED)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(fitting, "tune_rule", lambda *_: 1 / 0)
        labelfleet.train(data, run, overrides=ROUTED)
    program = (
        "import logging, sys, labelfleet; logging.basicConfig(level='INFO');"
        f"labelfleet.train({data!r}, {str(run)!r}, overrides={ROUTED});"
        f"print(labelfleet.load({str(run)!r}).predict({data!r}).labels, 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "units are done" in done.stderr
    assert done.stdout == f"{whole.predict(data).labels} False\n"
    assert whole.evaluate(data).metrics["p_at_1"] > 0.9


def test_compiled_code_is_cached_elsewhere_if_its_folder_cannot_be_written(tmp_path):
    (tmp_path / "__pycache__").touch()  # a file in its place stops even root
    (tmp_path / "loops.py").write_text(
        "from labelfleet.workers.heads.linear.compiling import compiled\n"
        "@compiled()\ndef double(x): return 2 * x\nassert double(2) == 4"
    )
    plain = {name: value for name, value in os.environ.items() if "NUMBA" not in name}
    for cache in ("cache", "__pycache__"):
        environment = plain | {"XDG_CACHE_HOME": str(tmp_path / cache)}
        subprocess.run([sys.executable, tmp_path / "loops.py"], env=environment, check=True)
    assert list((tmp_path / "cache").rglob("*.nbi")) or sys.platform != "linux"


def test_the_estimator_gives_the_best_tags_without_dense_scores():
    x, y = documents(1500, 1600, 20_000)
    model = labelfleet.LabelClusterClassifier(random_state=0).fit(x, y)
    labels, scores = model.predict_top_k(x[:50], 3)
    every = model.predict_proba(x[:50])
    assert every.shape == model.predict(x[:50]).shape == (50, 1600)
    assert scores == pytest.approx(-np.sort(-every)[:, :3], abs=1e-6)
    assert scores == pytest.approx(np.take_along_axis(every, labels, 1), abs=1e-6)
    assert (model.predict_top_k(x[:50], 101)[0][:, -1] == -1).all()
