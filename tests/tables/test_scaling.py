"""A column's unit, offset and neighbours must not decide what is learned from it."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.metrics import roc_auc_score

from labelfleet.orchestrator.scoring.cells import dense
from labelfleet.workers.tables.scaling import fit_columns, scale_rows
from tests.chains.data import fit

METHODS = {
    "kernel": {"method": "clusters"},
    "ecc": {"method": "ecc", "chains.count": 2},
    "forest": {"method": "powerset", "base.kind": "random_forest", "base.params.n_estimators": 10},
}
SPOILT = {
    "unix times": lambda x: 1.7e9 + 10 * x,
    "tiny": lambda x: 1e-30 * x,
    "huge": lambda x: 1e30 * x,
    "one wild cell": lambda x: np.where(np.arange(len(x))[:, None] == 0, 1e30, x),
}


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("spoil", SPOILT)
@pytest.mark.parametrize("method", METHODS)
def test_a_matrix_on_any_scale_is_learned(method, spoil, form):
    values = np.random.default_rng(0).normal(size=(400, 2))
    features, tags = form(SPOILT[spoil](values)), (values > 0.2).astype(int)
    fitted = fit(features[:300], tags[:300], METHODS[method], validate=True)
    assert (fitted.decide(fitted.scores(features[300:])) == tags[300:]).mean() > 0.92


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_an_irrelevant_category_does_not_hide_a_skewed_number(form):
    random = np.random.default_rng(0)
    size = random.normal(size=(900, 1))
    tags = (2 * size + random.logistic(size=(900, 2)) > 0).astype(int)
    features = form(np.c_[np.exp(2 * size), np.eye(200)[random.integers(200, size=900)]])
    scores = fit(features[:600], tags[:600], METHODS["kernel"], validate=True).scores(
        features[600:]
    )
    best = roc_auc_score(tags[600:], np.tile(size[600:], 2))
    assert roc_auc_score(tags[600:], scores) > best - 0.025


@pytest.mark.parametrize("seed", range(6))
def test_storage_changes_no_scaled_value(seed):
    random = np.random.default_rng(seed)
    counts = random.poisson(random.uniform(0.02, 0.4), (200, random.integers(1, 150)))
    matrix = np.c_[random.lognormal(0, 2, (200, seed % 3)), counts, random.random(200) < 0.5]
    no_text = np.zeros(matrix.shape[1], bool)
    expected, found = (
        dense(scale_rows(fit_columns(form(matrix), no_text), form(matrix)))
        for form in (np.asarray, sparse.csr_array)
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert np.mean(np.sum(expected[matrix.any(1)] ** 2, axis=1)) == pytest.approx(1, abs=0.1)
