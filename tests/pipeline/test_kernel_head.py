import numpy as np
import pytest
import torch
from scipy import optimize, sparse, special
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler, normalize

from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.pipeline.splitting import make_split
from labelfleet.workers.features import Features
from labelfleet.workers.heads.kernel import KernelHead, calibration
from labelfleet.workers.heads.kernel.space import kernel
from labelfleet.workers.targets import Schema, Targets
from labelfleet.workers.units import TrainingData
from tests.pipeline.made_up import as_tags, fit, tagged

GAMMA, RIDGE = 0.7, 0.2


def solved(x, targets, split, landmarks=8192):
    """Values before calibration: of the final model on all rows, and the held-out ones."""
    data = TrainingData(Features.of(x), targets, split)
    shared = KernelHead(landmarks, GAMMA, RIDGE).prepare(data, 0, "cpu")
    columns = np.arange(len(targets.schema.names))
    coefficients, held_out = shared.scratch["system"].solve(data, columns, "cpu")
    return (kernel(shared.model.arrays, GAMMA, x, "cpu") @ coefficients).numpy(), held_out.numpy()


def reference(points, y, rows):
    return KernelRidge(RIDGE, kernel="rbf", gamma=GAMMA).fit(points[rows], y[rows]).predict(points)


def standardized(x, rows=slice(None)):
    return StandardScaler().fit(x[rows]).transform(x) / x.shape[1] ** 0.5


def test_held_out_values_are_those_of_models_fitted_without_the_group():
    x, y = tagged(300)
    groups = np.random.default_rng(0).integers(120, size=300)
    split = make_split(as_tags(y), groups, seed=0, wanted_rows=120)
    final, held_out = solved(x, as_tags(y), split)
    points = standardized(x)
    assert final == pytest.approx(reference(points, y, slice(None)), abs=1e-3)
    for place, row in list(enumerate(np.flatnonzero(split.scored)))[::7]:
        expected = reference(points, y, groups != groups[row])[row]
        assert held_out[place] == pytest.approx(expected, abs=1e-3)


def test_sparse_rows_are_compared_by_direction():
    x, y = tagged(150, width=60)
    x = sparse.csr_array((x > 1).astype(np.float32))
    final, _ = solved(x, as_tags(y), make_split(as_tags(y), np.arange(150), seed=0))
    assert final == pytest.approx(reference(normalize(x.toarray()), y, slice(None)), abs=1e-3)


def test_blank_cells_are_left_out_of_the_fit_and_of_each_fold():
    x, y = tagged(200)
    blank = np.random.default_rng(0).random(y.shape) < np.linspace(0, 0.6, 8)
    targets = as_tags(y & ~blank, blank)
    split = make_split(targets, np.arange(200), seed=0, wanted_rows=80)
    final, held_out = solved(x, targets, split)
    points = standardized(x)
    for label in range(8):
        known = ~blank[:, label]
        assert final[:, label] == pytest.approx(reference(points, y[:, label], known), abs=5e-3)
        expected = reference(points, y[:, label], known & (split.fold != 1))[split.fold == 1]
        assert held_out[split.fold[split.scored] == 1, label] == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize("landmarks", [8192, 64])
def test_the_labels_of_validation_rows_never_reach_the_model(landmarks):
    x, y = tagged(300)
    valid = np.arange(300) >= 220
    split = make_split(as_tags(y), np.arange(300), seed=0, valid=valid)
    final, held_out = solved(x, as_tags(y), split, landmarks)
    flipped, _ = solved(x, as_tags(y ^ valid[:, None]), split, landmarks)
    assert (final == flipped).all()
    assert held_out == pytest.approx(final[valid], abs=2e-3)


def test_landmarks_come_close_to_the_exact_solution():
    x, y = tagged(3000, width=6)
    near, exact = (fit(x[:2000], as_tags(y[:2000]), {"head.landmarks": m}) for m in (200, 2000))
    assert [model.members[0].shared.info["exact"] for model in (near, exact)] == [False, True]
    areas = [roc_auc_score(y[2000:], model.scores(x[2000:])) for model in (near, exact)]
    assert areas[0] > areas[1] - 0.01 > 0.9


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
    assert roc_auc_score(y[model.held_out.rows], model.held_out.scores) <= 0.55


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
        fit(x, as_tags(y), {"head": head}).held_out.scores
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
        pull = calibration.PULL * ((curve - calibration.UNINFORMED) ** 2).sum()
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
