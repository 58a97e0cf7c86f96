from collections import Counter

import numpy as np
import pytest
import torch
from scipy import optimize, sparse, special
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import StandardScaler, normalize

from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.pipeline.splitting import make_split
from labelfleet.workers.errors import UserError
from labelfleet.workers.features import Features
from labelfleet.workers.heads.kernel import KernelHead, calibration, preparation, sums, systems
from labelfleet.workers.heads.kernel.basis import JITTER
from labelfleet.workers.heads.kernel.space import kernel, landmark_points, with_rows
from labelfleet.workers.targets import Schema, Targets
from labelfleet.workers.units import TrainingData
from tests.pipeline.made_up import as_tags, fit, sharded, tagged

GAMMA, RIDGE = 0.7, 0.2


@pytest.fixture
def plain_weights(monkeypatch):
    monkeypatch.setattr(systems, "WEIGHT_NOISE", 0)


def prepared(x, targets, split, landmarks=8192, images=False):
    data = TrainingData(Features.of(x, ((x.shape[1],),) if images else ()), targets, split)
    return data, KernelHead(landmarks, GAMMA, RIDGE).prepare(data, 0, "cpu")


def solved(data, shared):
    """Values before calibration: of the final model on all rows, and the held-out ones."""
    columns = np.arange(len(data.targets.schema.names))
    coefficients, held_out = shared.scratch["system"].solve(data, columns, "cpu")
    embedded = kernel(shared.model.arrays, GAMMA, data.features.shard(0), "cpu")
    return (embedded @ coefficients).numpy(), held_out.numpy()


def reference(data, shared):
    """scikit-learn's values for all rows, as a function of the labels and the rows to fit."""
    space, x = shared.model.arrays, data.features.shard(0)
    points = landmark_points(with_rows(space, x, "cpu"), x.shape[1]).astype(float)
    gram, ridge = rbf_kernel(points, gamma=GAMMA), RIDGE
    if not shared.model.info["exact"]:
        landmarks = landmark_points(space, x.shape[1]).astype(float)
        across = rbf_kernel(points, landmarks, gamma=GAMMA)
        own = rbf_kernel(landmarks, gamma=GAMMA) + JITTER * np.eye(across.shape[1])
        gram = across @ np.linalg.solve(own, across.T)
        ridge += sums.extra_ridge(1 - gram.diagonal().mean())

    def values(y, rows, held_from=None):
        """With `held_from`, the labels are moved to the mean that they have in those rows."""
        shift = 0 if held_from is None else y[held_from].mean(0) - y[rows].mean(0)
        model = KernelRidge(ridge, kernel="precomputed").fit(gram[rows][:, rows], y[rows] + shift)
        return model.predict(gram[:, rows])

    return values


@pytest.mark.usefixtures("plain_weights")
@pytest.mark.parametrize("kind", ["images", "dense", "sparse", "large groups"])
def test_held_out_values_are_those_of_models_fitted_without_the_group(kind, monkeypatch):
    x, y = tagged(300, width=40)
    x = sparse.csr_array((x > 1).astype(np.float32)) if kind == "sparse" else x
    groups = np.random.default_rng(0).integers(120, size=300)
    split = make_split(as_tags(y), groups, seed=0, wanted_rows=120)
    if kind == "large groups":
        monkeypatch.setattr(sums, "LARGEST_LEFT_OUT_GROUP", 2)
        groups = split.fold
    system = prepared(x, as_tags(y), split, images=kind == "images")
    assert system[1].model.info["exact"] == (kind == "images")
    (final, held_out), expected = solved(*system), reference(*system)
    assert final == pytest.approx(expected(y, slice(None)), abs=2e-3)
    for place, row in list(enumerate(np.flatnonzero(split.scored)))[::17]:
        without = expected(y, groups != groups[row], slice(None))
        assert held_out[place] == pytest.approx(without[row], abs=2e-3)


@pytest.mark.usefixtures("plain_weights")
@pytest.mark.parametrize("images", [False, True])
def test_blank_cells_are_left_out_of_the_fit_and_of_each_fold(images):
    x, y = tagged(200)
    blank = np.random.default_rng(0).random(y.shape) < np.linspace(0, 0.6, 8)
    targets = as_tags(y & ~blank, blank)
    split = make_split(targets, np.arange(200), seed=0, wanted_rows=80)
    system = prepared(x, targets, split, images=images)
    (final, held_out), expected = solved(*system), reference(*system)
    for label in range(8):
        known = ~blank[:, label]
        assert final[:, label] == pytest.approx(expected(y[:, label], known), abs=5e-3)
        without = expected(y[:, label], known & (split.fold != 1), known)[split.fold == 1]
        assert held_out[split.fold[split.scored] == 1, label] == pytest.approx(without, abs=5e-3)


@pytest.mark.usefixtures("plain_weights")
@pytest.mark.parametrize("images", [False, True])
def test_validation_rows_never_reach_the_model(images):
    x, y = tagged(300)
    valid = np.arange(300) >= 220
    split = make_split(as_tags(y), np.arange(300), seed=0, valid=valid)
    final, held_out = solved(*prepared(x, as_tags(y), split, images=images))
    others = (x + valid[:, None], as_tags(y ^ valid[:, None]))
    changed, _ = solved(*prepared(*others, split, images=images))
    assert (final == changed)[~valid].all()
    assert held_out == pytest.approx(final[valid], abs=2e-3)


def test_landmarks_come_close_to_the_exact_solution():
    x, y = tagged(2000, width=6)
    model = fit(x[:1000], as_tags(y[:1000]), {"head.landmarks": 200})
    info, points = model.members[0].shared.info, StandardScaler().fit_transform(x) / 6**0.5
    exact = KernelRidge(info["ridge"], kernel="rbf", gamma=info["gamma"]).fit(
        points[:1000], y[:1000].astype(float)
    )
    best = roc_auc_score(y[1000:], exact.predict(points[1000:]))
    assert roc_auc_score(y[1000:], model.scores(x[1000:])) > best - 0.005 > 0.9


class ManyMachines(LocalEngine):
    """Divides the work as for several nodes, and notes the tasks."""

    def __init__(self, machines):
        super().__init__(cores=1)
        self.count, self.tasks = machines, Counter()

    def machines(self, gpu):
        return self.count

    def keep(self, function, calls, count, gpu):
        self.tasks[function.__name__] += count
        return super().keep(function, calls, count, gpu)


@pytest.mark.parametrize("blank_share", [0, 0.1])
def test_machines_and_shards_change_scores_only_by_rounding(blank_share, monkeypatch):
    x, y = tagged(1200)
    blank = np.random.default_rng(0).random(y.shape) < blank_share
    targets, settings = as_tags(y & ~blank, blank), {"head.landmarks": 64}
    whole = fit(x, targets, settings)
    monkeypatch.setattr(preparation, "FEWEST_MACHINE_ROWS", 100)
    monkeypatch.setattr(preparation, "MOST_TASK_ROWS", 150)
    for machines, tasks in ((1, (8, 0)), (2, (8, 0)), (5, (10, 3))):
        engine = ManyMachines(machines)
        spread = fit(sharded(x, 10_000), targets, settings, engine)
        assert (engine.tasks["sum_rows"], engine.tasks["add_sums"]) == tasks
        assert engine.tasks["factorize_sums"] == (6 if blank_share else 1)
        assert spread.scores(x) == pytest.approx(whole.scores(x), abs=1e-3)
        assert spread.held_out.scores == pytest.approx(whole.held_out.scores, abs=1e-3)


@pytest.mark.parametrize("rows", [30, 60, 150])
@pytest.mark.parametrize("kind", ["images", "table", "blanks"])
def test_held_out_values_of_noise_rank_at_chance(rows, kind):
    """Under a strong ridge the values are nearly the labels' means, which is the hardest case."""
    random = np.random.default_rng(rows)
    x, y = random.normal(size=(rows, 10)).astype("f4"), random.random((rows, 300)) < 0.35
    blank = random.random(y.shape) < (0.3 if kind == "blanks" else 0)
    features = Features.of(x, ((10,),) if kind == "images" else ())
    settings = {"head.gamma": 0.0625, "head.ridge": 10, "clusters.strategy": "none"}
    held_out = fit(features, as_tags(y & ~blank, blank), settings).held_out
    columns = zip(held_out.scores.T, y[held_out.rows].T, ~blank[held_out.rows].T, strict=True)
    areas = [
        (scores[truth & known, None] > scores[~truth & known]).mean()
        for scores, truth, known in columns
    ]
    assert np.mean(areas) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("wrong", [np.nan, np.inf])
def test_a_unit_whose_scores_are_not_finite_fails(wrong, monkeypatch):
    monkeypatch.setattr(calibration, "probabilities", lambda curve, terms, values: values * wrong)
    x, y = tagged(60)
    with pytest.raises(UserError, match="NaN or infinite"):
        fit(x, as_tags(y))


def test_scores_do_not_depend_on_the_partition():
    x, y = tagged()
    whole = fit(x, as_tags(y), {"clusters.strategy": "none"})
    parted = fit(x, as_tags(y), {"clusters.strategy": "redundant", "clusters.count": 4})
    assert parted.scores(x) == pytest.approx(whole.scores(x), abs=1e-4)


def test_scores_can_be_read_as_probabilities():
    x, y = tagged(6000, labels=20, noise=0.8)
    scores = fit(x[:1200], as_tags(y[:1200])).scores(x[1200:])
    bins = np.digitize(scores, [0.05, 0.2, 0.4, 0.6, 0.8])
    for each in range(6):
        assert y[1200:][bins == each].mean() == pytest.approx(scores[bins == each].mean(), abs=0.06)


def test_classes_get_probabilities_that_sum_to_one():
    x, _ = tagged(900, width=4)
    codes = np.column_stack([x[:, :3].argmax(1), x[:, 3] > 0, np.zeros(900)]).astype(int)
    targets = Targets.from_codes(
        Schema(tuple("abc"), (tuple("xyz"), ("no", "yes"), ("only",))), codes
    )
    model = fit(x[:600], targets.take(slice(600)))
    scores = model.scores(x[600:])
    assert np.add.reduceat(scores, [0, 3, 5], axis=1) == pytest.approx(1, abs=1e-5)
    assert (model.decide(scores) == targets.positives.toarray()[600:]).mean() > 0.95


def test_identical_features_cannot_give_away_a_held_out_label():
    y = tagged(300)[1]
    model = fit(np.ones((300, 3), np.float32), as_tags(y))
    assert roc_auc_score(y[model.held_out.rows], model.held_out.scores) == 0.5


def test_a_blend_is_never_worse_on_the_rows_that_chose_it():
    x, y = tagged(600)
    model = fit(x, as_tags(y), {"head.blend": True, "head.hidden": 32, "optimize": "auroc"})
    assert sum(member.weight for member in model.members) == pytest.approx(1)
    alone = fit(x, as_tags(y))
    tuning = ~model.held_out.reported
    blended, plain = (roc_auc_score(y[tuning], m.held_out.scores[tuning]) for m in (model, alone))
    assert blended >= plain - 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("landmarks", [8192, 64])
def test_a_gpu_gives_the_scores_of_a_cpu(landmarks):
    x, y = tagged()
    settings = {"head.landmarks": landmarks, "head.gamma": GAMMA, "head.ridge": RIDGE}
    on_gpu, on_cpu = (fit(x, as_tags(y), settings, LocalEngine(share)) for share in (0.5, 0))
    assert on_gpu.scores(x, "cuda") == pytest.approx(on_cpu.scores(x), abs=5e-3)


def test_held_out_scores_of_landmarks_foretell_those_of_new_rows_under_a_small_ridge():
    x, y = tagged(2400, width=60, noise=0)
    model = fit(x[:1400], as_tags(y[:1400]), {"head.landmarks": 650, "head.ridge": 0.003})
    held_out = roc_auc_score(y[model.held_out.rows], model.held_out.scores)
    assert held_out == pytest.approx(roc_auc_score(y[1400:], model.scores(x[1400:])), abs=0.02)


@pytest.mark.usefixtures("plain_weights")
def test_the_linear_mode_is_ridge_regression_on_rows_of_unit_length():
    x, y = tagged(150, width=60)
    x = sparse.csr_array((x > 1).astype(np.float32))
    model = fit(x, as_tags(y), {"head.linear": True, "head.ridge": 2, "clusters.strategy": "none"})
    design = np.column_stack([normalize(x.toarray()), np.ones(150)])
    expected = Ridge(2, fit_intercept=False).fit(design, y).coef_.T
    assert model.members[0].models[0].arrays["coefficients"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("width", "same_as"), [(60, {"gamma": 1, "ridge": 1}), (1100, None)])
def test_only_wide_tables_are_fitted_linearly_under_wide(width, same_as):
    x, y = tagged(150, width=width)
    x = sparse.csr_array((x > 1).astype(np.float32))
    found, expected = (
        fit(x, as_tags(y), {"head": head | {"kind": "kernel"}}).held_out.scores
        for head in ({"linear": "wide"}, same_as or {"linear": True})
    )
    assert found == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("strength", [6, -3])
def test_the_calibration_curve_is_the_optimum_that_scipy_finds(strength):
    random = np.random.default_rng(0)
    values = random.uniform(1, 2, (400, 6)).astype(np.float32)  # above 1, no cell is sampled out
    terms = calibration.frequency_terms(np.array([3, 10, 30, 60, 120, 200]), np.full(6, 400), 400)
    truth = random.random(values.shape) < special.expit(strength * (values - 1.5) + terms[0])

    def loss(curve):
        predicted = calibration.probabilities(
            curve, *(torch.tensor(a).double() for a in (terms, values))
        )
        likelihood = np.where(truth, predicted, 1 - predicted).clip(1e-300)
        pull = calibration.PENALTY * ((curve - calibration.UNINFORMED) ** 2).sum()
        return pull - np.log(likelihood).sum()

    found = calibration.fit_curve(values, truth, np.ones_like(truth), terms, seed=0)
    bounds = optimize.Bounds(calibration.LOWEST, np.inf)
    best = optimize.minimize(loss, np.full(6, 0.1), bounds=bounds, options={"ftol": 1e-14})
    assert (found >= calibration.LOWEST - 1e-9).all()
    assert loss(found) == pytest.approx(best.fun, abs=0.01)


@pytest.mark.parametrize("shape", [(20, 3), (37, 1), (101, 19)])
def test_a_rows_probabilities_do_not_depend_on_its_place(shape):
    random = np.random.default_rng(0)
    terms = torch.tensor(calibration.frequency_terms(np.arange(shape[1]), np.array(40), 40))
    for _ in range(50):
        values, order = torch.tensor(random.random(shape, "f4")), random.permutation(shape[0])
        in_order, shuffled = (
            calibration.probabilities(calibration.UNINFORMED, terms, rows)
            for rows in (values, values[order])
        )
        assert torch.equal(in_order[order], shuffled)


def test_probabilities_follow_the_logistic_curve_out_to_both_ends():
    values = np.array([[-1e30], [-50], [-5], [0], [0.5], [1], [50], [1e30]], np.float32)
    found = calibration.probabilities(
        calibration.UNINFORMED, torch.ones(2, 1), torch.tensor(values)
    )
    assert found.numpy() == pytest.approx(special.expit(8 * values - 4), rel=1e-6, abs=0)
