"""Held-out scores on noise, and what a stored forest gives away."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.metrics import roc_auc_score

from labelfleet.workers.chains import forest
from tests.chains.data import fit

WEAK = {"base.params.C": 1e-3}
STUMPS = {"base.params.n_estimators": 2, "base.params.min_samples_leaf": 20}


@pytest.mark.parametrize("share", [0.03, 0.3])
@pytest.mark.parametrize(
    "settings",
    [
        {"method": "binary_relevance", **WEAK},
        {"method": "ecc", "chains.count": 2, **WEAK},
        {"method": "powerset", **WEAK},
        {"method": "powerset", "base.kind": "extra_trees", **STUMPS},
    ],
)
def test_held_out_scores_of_noise_are_at_chance(settings, share):
    random = np.random.default_rng(0)
    tags = (random.random((60, 120)) < share).astype(int)
    held = fit(random.normal(size=(60, 30)), tags, settings, validate=True).held_out
    found = tags[held.rows].any(0)
    auroc = roc_auc_score(tags[held.rows][:, found], held.scores[:, found])
    assert auroc == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("rows", [7, 23, 400])
def test_coarse_features_keep_their_order_and_hide_single_rows(rows, form):
    random = np.random.default_rng(rows)
    features = np.c_[
        random.lognormal(3, 1, rows), random.integers(1, 40, rows), np.arange(rows) < 2
    ]
    coarse = forest.coarsened(form(features), 64)
    coarse = coarse.toarray() if sparse.issparse(coarse) else coarse
    for column in (0, 1):
        assert np.unique(coarse[:, column], return_counts=True)[1].min() >= forest.BIN_ROWS
        assert (np.diff(coarse[np.argsort(features[:, column]), column]) >= 0).all()
    assert len(np.unique(coarse[:, 0])) >= min(64, rows // 5)
    np.testing.assert_array_equal(coarse[:, 2], features[:, 2])


def test_no_threshold_of_a_coarse_forest_lies_half_way_between_two_rows():
    random = np.random.default_rng(0)
    amounts, tags = random.uniform(1, 2, (40, 1)), random.integers(2, size=(40, 2))
    halves = ((amounts.astype("f4") + amounts.astype("f4").T.astype(float)) / 2).ravel()
    settings = {"method": "powerset", "base.kind": "random_forest", "base.params.n_estimators": 5}
    for bins, found in (({}, True), ({"base.bins": 64}, False)):
        [model] = fit(amounts, tags, settings | bins).members[0].models
        assert np.isin(model.arrays["0.thresholds"], halves).any() == found
