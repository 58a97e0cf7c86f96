"""What the recipient of a run could try, to get a table's rows from the kernel head's files."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

from labelfleet.orchestrator.runs.model_files import ModelFiles
from labelfleet.workers.features import Features
from labelfleet.workers.heads.kernel import mixtures, systems
from labelfleet.workers.heads.kernel.basis import JITTER
from labelfleet.workers.heads.kernel.space import as_matrix, landmark_points
from labelfleet.workers.heads.scaling import scale
from tests.pipeline.made_up import as_tags, fit, tagged


@pytest.fixture
def stored(tmp_path):
    """Fits a table, and gives the arrays of the finished run's two model files."""

    def arrays(x, y, **head):
        files = ModelFiles(str(tmp_path))
        settings = {"head": {"kind": "kernel", **head}, "clusters.strategy": "none"}
        shared, unit = fit(x, as_tags(y), settings, store=files).members[0].files
        return load_file(files.location(shared)) | load_file(files.location(unit))

    return arrays


def dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def scaled(run, x):
    """The run holds its scaling, so whoever has these has the rows."""
    return dense(as_matrix(scale(run, x, "cpu")))


def customers(rows, seed=0):
    """Skewed amounts, whole numbers and a one-hot category."""
    random = np.random.default_rng(seed)
    amounts = random.lognormal(4, 1, (rows, 4)).round(2)
    whole, category = random.integers(18, 90, (rows, 3)), np.eye(5)[random.integers(5, size=rows)]
    return np.hstack([amounts, whole, category]), random.random((rows, 4)) < 0.4


def messages(rows):
    """Each has common words, and three of its own."""
    random = np.random.default_rng(0)
    common = random.random((rows, 100)) < 0.1
    x = sparse.csr_array(np.hstack([common, np.eye(rows).repeat(3, 1)]), dtype=np.float32)
    return x, random.random((rows, 4)) < 0.4


@pytest.mark.parametrize("rows", [4, 12, 45, 600])
def test_no_landmark_is_near_a_row(rows, stored):
    x, y = customers(rows)
    run = stored(x, y)
    assert cdist(scaled(run, x), run["points"]).min() > 0.05


def test_landmarks_are_hardly_nearer_to_training_rows_than_to_other_rows(stored):
    (x, y), (others, _) = customers(600), customers(600, seed=1)
    run = stored(x, y)
    nearest = cdist(scaled(run, np.vstack([x, others])), run["points"]).min(1)
    assert roc_auc_score(np.arange(1200) >= 600, nearest) < 0.62


def test_a_tables_columns_beside_images_are_not_stored(stored):
    x, y = customers(100)
    both = np.hstack([tagged(100, width=8)[0], x])
    run = stored(Features.of(both, ((8,),)), y)
    assert cdist(scaled(run, both)[:, 8:], run["points"][:, 8:]).min() > 0.02


@pytest.mark.parametrize("rows", [45, 600])
def test_knowing_which_rows_were_mixed_does_not_solve_for_them(rows, stored, monkeypatch):
    mixed, nearest = [], mixtures._nearest
    monkeypatch.setattr(mixtures, "_nearest", lambda *a: mixed.append(nearest(*a)) or mixed[0])
    x, y = customers(rows)
    run = stored(x, y)
    [members], truth = mixed, scaled(run, x)
    mixing = np.eye(rows)[members].mean(1)
    for ridge in (1e-6, 1e-4, 1e-3, 1e-2, 1e-1):
        normal = mixing.T @ mixing + ridge * np.eye(rows)
        found = np.linalg.solve(normal, mixing.T @ run["points"][: len(members)])
        errors = (abs(found - truth) / truth.std(0))[:, :7]
        assert np.median(errors) > 0.2
        assert not (errors[:, 4:] < 0.5 / x[:, 4:7].std(0)).all(1).any()  # no rounding finds a row


def test_the_seed_does_not_repeat_the_noise_without_the_table():
    x, other = customers(300)[0], customers(300, seed=1)[0]
    own, rounded, guessed = (
        mixtures.secret_random(table, seed=0).random() for table in (x, x.astype("f4"), other)
    )
    assert own == rounded != guessed


def test_an_outlier_does_not_show_in_any_mean(stored):
    x, y = customers(600)
    x = np.column_stack([x, np.random.default_rng(0).normal(size=600), np.arange(600) == 7])
    x[7, -2] = 1e7
    run = stored(x, y)
    assert abs(run["points"][:, -2]).max() < 0.3 * scaled(run, x)[7, -2]
    assert not run["points"][:, -1].any()


@pytest.mark.parametrize("rows", [20, 400])
def test_landmarks_hold_no_rare_word_and_list_no_message(rows, stored):
    x, y = messages(rows)
    run = stored(x, y)
    landmarks = landmark_points(run, len(run["factor"])).toarray()
    x = x.toarray()[:, run.get("used_features", slice(None))] > 0
    assert not landmarks[:, x.sum(0) < 3].any()
    for words in x[x[:, :100].sum(1) >= 8, :100]:
        largest = np.argsort(-landmarks[:, :100])[:, : words.sum()]
        assert not words[largest].all(1).any()


def test_linear_weights_leave_out_rare_words_and_rare_labels(stored):
    x, y = messages(200)
    y[:, 0] = np.arange(200) == 5
    run = stored(x, y, linear=True)
    assert run["linear_columns"].tolist() == list(range(100))
    assert run["coefficients"].shape == (101, 4)
    assert run["coefficients"].any(0).tolist() == [False, True, True, True]


@pytest.mark.parametrize("noise", [0, systems.WEIGHT_NOISE])
def test_the_coefficients_of_many_labels_do_not_solve_for_the_rows(noise, stored, monkeypatch):
    """They satisfy K(landmarks, landmarks) c = K(landmarks, rows) a, for some a.

    This attacker even starts beside the true rows. Without the noise, that finds them.
    """
    monkeypatch.setattr(systems, "WEIGHT_NOISE", noise)
    x, y = tagged(30, width=6, labels=20)
    run = stored(x, y, gamma=0.5, ridge=0.3)
    landmarks, truth = (torch.tensor(a).double() for a in (run["points"], scaled(run, x)))

    def similarity(points):
        return (-0.5 * (landmarks[:, None] - points).square().sum(2)).exp()

    whitener = torch.linalg.cholesky(similarity(landmarks) + JITTER * torch.eye(len(landmarks)))
    weights, inverse = whitener.T @ torch.tensor(run["coefficients"]).double(), whitener.inverse()
    rows = truth + 0.02 * torch.tensor(np.random.default_rng(0).normal(size=truth.shape))
    solver = torch.optim.LBFGS(
        [rows.requires_grad_()], max_iter=200, line_search_fn="strong_wolfe", tolerance_change=0
    )

    def misfit():
        solver.zero_grad()
        span = torch.linalg.qr(inverse @ similarity(rows)).Q
        (loss := (weights - span @ (span.T @ weights)).square().sum()).backward()
        return loss

    solver.step(misfit)
    error = ((rows.detach() - truth).abs() / truth.std(0)).median()
    assert error > 0.1 if noise else error < 0.001
