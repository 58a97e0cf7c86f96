"""The built-in logistic regression against scikit-learn's optimum."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from labelfleet import BinaryRelevance, ClassifierChainEnsemble
from labelfleet.workers.chains.learners import ChainLearner
from labelfleet.workers.chains.logistic import Logistic
from labelfleet.workers.chains.solver import Settings
from labelfleet.workers.errors import UserError
from labelfleet.workers.features import Features
from labelfleet.workers.units import Split, TrainingData, Unit, fit_unit
from tests.chains.data import as_targets, linked_classes, linked_tags

EXACT = {"tol": 1e-4}


def exact(C=1.0):
    return LogisticRegression(C=C, solver="newton-cholesky", tol=1e-10, max_iter=500)


def random_problem(seed):
    """Tall or wide, sparse or dense, on any scale, with rare and common labels."""
    random = np.random.default_rng(seed)
    rows, width = random.integers(30, 300), random.integers(1, 80)
    features = random.normal(size=(rows, width)) @ (np.eye(width) + random.normal(size=width))
    logits = features @ random.normal(size=(width, 4)) / features.std() / width**0.5
    logits += random.normal(size=logits.shape)
    codes = (logits > np.quantile(logits, [0.1, 0.5, 0.9, 0.96], axis=0).diagonal()).astype(int)
    codes[:, 1] += logits[:, 0] > 0  # a target of three classes
    features *= 10 ** random.uniform(-2, 2, width)
    if seed % 2:
        features = sparse.csr_array(features * (random.random(features.shape) < 0.15))
    else:
        features += 10 ** random.uniform(0, 3, width)
    return features, codes, float(10 ** random.uniform(-2, 1))


@pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("seed", range(16))
def test_reaches_scikit_learns_optimum(seed):
    features, codes, C = random_problem(seed)
    model = BinaryRelevance(base_params={"C": C, **EXACT}).fit(features, codes)
    dense = features.toarray() if sparse.issparse(features) else features - features.mean(axis=0)
    for ours, column in zip(model.predict_proba(features), codes.T, strict=True):
        np.testing.assert_allclose(
            ours, exact(C).fit(dense, column).predict_proba(dense), atol=0.01
        )


def test_default_tolerance_is_close_to_the_optimum():
    features, tags = linked_tags()
    ours = BinaryRelevance().fit(features, tags).predict_proba(features)
    theirs = [exact().fit(features, tag).predict_proba(features)[:, 1] for tag in tags.T]
    np.testing.assert_allclose(ours, np.transpose(theirs), atol=0.02)


@pytest.mark.parametrize("inputs", ["true_labels", "predictions", "out_of_fold"])
@pytest.mark.parametrize("problem", [linked_tags, linked_classes])
@pytest.mark.parametrize("blank", [0.0, 0.2])
def test_batched_chain_equals_one_fitted_link_by_link(inputs, problem, blank):
    features, codes = problem(rows=200)
    y = np.where(np.random.default_rng(1).random(codes.shape) < blank, np.nan, codes)
    settings = {"n_chains": 4, "chain_inputs": inputs, "vote": "average", "random_state": 0}
    ours = ClassifierChainEnsemble(base_params={"tol": 1e-5}, **settings).fit(features, y)
    theirs = ClassifierChainEnsemble(exact(), **settings).fit(features, y)
    gaps = abs(np.hstack(ours.predict_proba(features)) - np.hstack(theirs.predict_proba(features)))
    assert np.quantile(gaps, 0.99) < 0.002


def test_links_beyond_one_batch_read_only_earlier_links():
    features, tags = linked_tags(rows=300, labels=70)
    tags[:, 10:] &= np.random.default_rng(0).random((300, 60)) < 0.15  # so the inputs are sparse
    chain = ClassifierChainEnsemble(n_chains=1, order="given", base_params=EXACT)
    arrays = chain.fit(features, tags).model_.members[0].models[0].arrays
    assert not np.tril(arrays["links"]).any()
    for link in (1, 34, 35, 69):
        theirs = exact().fit(np.c_[features, tags[:, :link]], tags[:, link])
        ours = np.r_[arrays["weights"][:, link], arrays["links"][:link, link]]
        np.testing.assert_allclose(ours, theirs.coef_[0], atol=0.005)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_large_offset_in_a_feature_changes_nothing(form):
    features, tags = linked_tags()
    dated = form(features + 2e7 * (np.arange(8) == 0))
    expected, found = (BinaryRelevance().fit(X, tags).predict_proba(X) for X in (features, dated))
    np.testing.assert_allclose(found, expected, atol=0.02)
    rare = features * (np.arange(len(features)) % 10 == 0)[:, None]
    with pytest.raises(UserError, match="too large"):
        BinaryRelevance().fit(form(rare * 1e25), tags)


def test_says_when_it_has_not_converged():
    with pytest.warns(ConvergenceWarning, match="did not converge in 1 iterations"):
        BinaryRelevance(base_params={"max_iter": 1, **EXACT}).fit(*linked_tags())


def fitted_chain(features, codes, device="cpu", warm=False):
    data = TrainingData(
        Features.of(features), as_targets(codes), Split.without_validation(len(codes))
    )
    learner = ChainLearner(base=Logistic(Settings(tol=1e-3)), warm=warm)
    unit = Unit(0, np.arange(codes.shape[1]), seed=0)
    return fit_unit(learner, unit, data, learner.prepare(data, 0, device), device=device).model


def test_a_warm_start_takes_fewer_steps_to_the_same_place():
    random = np.random.default_rng(0)
    features = random.normal(size=(600, 20))
    tags = (features @ random.normal(size=(20, 6)) + random.logistic(size=(600, 6)) > 0).astype(int)
    cold, warm = fitted_chain(features, tags), fitted_chain(features, tags, warm=True)
    assert warm.info["iterations"] < cold.info["iterations"]
    np.testing.assert_allclose(warm.arrays["weights"], cold.arrays["weights"], atol=0.01)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize("device", ["cpu:0", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("problem", [linked_tags, linked_classes])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_torch_finds_what_numpy_finds(device, problem, form):
    if device == "cuda" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")
    features, codes = problem()
    codes[::7, 0] = -1
    expected, found = (fitted_chain(form(features), codes, where) for where in ("cpu", device))
    for name in ("weights", "links"):
        np.testing.assert_allclose(found.arrays[name], expected.arrays[name], atol=0.02)
