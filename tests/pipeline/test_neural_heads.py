import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.metrics import roc_auc_score
from timm.loss import AsymmetricLossMultiLabel

from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.workers.features import Features
from labelfleet.workers.heads.losses import LOSSES
from labelfleet.workers.heads.neural import shuffled_batches
from labelfleet.workers.vision.pooling import channels_max_pool
from tests.pipeline.made_up import as_tags, fit, tagged

DENSE = {"head.kind": "dense", "head.hidden": 64, "head.epochs": 15}


def test_losses_by_hand():
    logits = torch.logit(torch.tensor([0.8, 0.8, 0.5]))
    truth, propensity = torch.tensor([1.0, 0, 1]), torch.tensor(0.25)
    expected = {
        "bce": -np.log([0.8, 0.2, 0.5]),
        "hamming": [0.04, 0.64, 0.25],
        "propensity": [4 * 0.6 * 0.04, 4 * 0.6 * 0.64, 0],
        "weighted_bce": -np.log([0.8, 0.2, 0.5]) * [4, 1, 4],
    }
    for name, values in expected.items():
        assert LOSSES[name](logits, truth, propensity).numpy() == pytest.approx(values, abs=1e-6)


def test_the_asymmetric_loss_equals_timms():
    logits = 3 * torch.randn(50, 7, generator=torch.Generator().manual_seed(0))
    truth = (logits.roll(1) > 1).float()
    expected = AsymmetricLossMultiLabel(gamma_neg=4, gamma_pos=0, clip=0.05)(logits, truth)
    assert float(LOSSES["asymmetric"](logits, truth, torch.ones(7)).sum(1).mean()) == pytest.approx(
        float(expected), rel=1e-4
    )


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_losses_and_gradients_stay_finite_in_16_bits(name, dtype):
    logits = torch.tensor([-6e4, -30, 0, 30, 6e4] * 2, dtype=dtype, requires_grad=True)
    loss = LOSSES[name](logits.float(), torch.arange(10.0) // 5, torch.tensor(0.05)).sum()
    loss.backward()
    assert loss.isfinite() and logits.grad.isfinite().all()


@pytest.mark.parametrize("loss", ["bce", "hamming", "weighted_bce", "asymmetric"])
def test_the_dense_head_learns(loss):
    x, y = tagged(900)
    model = fit(x[:600], as_tags(y[:600]), DENSE | {"head.loss": loss})
    assert roc_auc_score(y[600:], model.scores(x[600:])) > 0.9


def test_the_dense_head_learns_from_sparse_rows_with_blank_cells():
    x, _ = tagged(900, width=40)
    y, blank = x[:, :5] > 0.8, np.random.default_rng(0).random((900, 5)) < 0.5
    x = sparse.csr_array((x > 0.8).astype(np.float32))
    model = fit(x[:600], as_tags(y & ~blank, blank).take(slice(600)), DENSE)
    scores = model.scores(x[600:])
    assert roc_auc_score(y[600:], scores) > 0.95
    assert scores.mean() == pytest.approx(y.mean(), abs=0.05)  # as zeros, blanks would halve it


def test_training_stops_early_on_noise():
    x, y = tagged(300, width=200, noise=100)
    model = fit(x, as_tags(y), DENSE | {"head.epochs": 60, "clusters.strategy": "none"})
    info = model.members[0].models[0].info
    assert info["epochs"] == np.argmin(info["curve"]["validation"]) + 1
    assert len(info["curve"]["validation"]) < 15


def test_the_convolutional_head_finds_a_channel_that_fires_anywhere():
    random = np.random.default_rng(0)
    maps, y = random.random((700, 4, 4, 16)).astype(np.float16), random.random((700, 2)) < 0.4
    for row, label in zip(*np.nonzero(y), strict=True):
        maps[row, random.integers(4), random.integers(4), 15 * label] = 4
    model = fit(maps[:500], as_tags(y[:500]), DENSE | {"head.kind": "conv"})
    assert roc_auc_score(y[500:], model.scores(maps[500:])) > 0.97


@pytest.mark.parametrize(
    ("window", "stride"), [(32, 8), (8, 8), (12, 8), (5, 3), (8, 24), (512, 8)]
)
def test_channel_pooling_from_stored_blocks_equals_the_sliding_maximum(window, stride):
    maps = np.random.default_rng(0).random((2, 3, 512), np.float32)
    expected = np.stack(
        [maps[..., s : s + window].max(-1) for s in range(0, 513 - window, stride)], -1
    )
    block = np.gcd(window, stride)
    stored = channels_max_pool(torch.from_numpy(maps), block, block)
    assert (channels_max_pool(stored, window // block, stride // block).numpy() == expected).all()


def test_batches_bring_each_row_once_with_its_own_features():
    values = np.arange(100.0)[:, None]
    features = Features(np.split(values, 10), (10,) * 10, (1,))
    rows = np.arange(0, 100, 3)
    batches = list(shuffled_batches(features, rows, 4, np.random.default_rng(0)))
    assert sorted(np.concatenate([batch for batch, _ in batches])) == list(rows)
    assert all((block[:, 0] == batch).all() for batch, block in batches)


@pytest.mark.gpu
def test_the_dense_head_learns_in_half_precision_on_a_gpu():
    x, y = tagged(900)
    model = fit(x[:600], as_tags(y[:600]), DENSE, LocalEngine(0.5))
    assert roc_auc_score(y[600:], model.scores(x[600:], "cuda")) > 0.9
