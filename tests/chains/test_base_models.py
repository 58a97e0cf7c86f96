"""Base models named in a recipe, and how they are stored."""

import sys

import numpy as np
import pytest
import skops.io
from scipy import sparse
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC

from labelfleet.orchestrator.config.loading import load_recipe
from labelfleet.orchestrator.methods.base_models import SHORT_NAMES
from labelfleet.orchestrator.methods.table import method_of
from labelfleet.orchestrator.storage import third_party
from labelfleet.workers.chains import forest
from labelfleet.workers.errors import UserError
from tests.chains.data import as_targets, fit, linked_classes

QUICK = {
    "random_forest": {"n_estimators": 10},
    "extra_trees": {"n_estimators": 10},
    "gradient_boosting": {"max_iter": 15},
    "lightgbm": {"n_estimators": 15},
    "xgboost": {"n_estimators": 15},
    "catboost": {"iterations": 30},
    "dense": {"hidden": 32, "epochs": 8},
}


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("kind", [*SHORT_NAMES, "dense", "sklearn.naive_bayes.GaussianNB"])
def test_each_kind_learns_and_survives_storage(kind, form):
    if kind in ("lightgbm", "xgboost", "catboost"):
        pytest.importorskip(kind)
    features, codes = linked_classes(rows=500)
    settings = {"method": "chain", "base": {"kind": kind, "params": QUICK.get(kind, {})}}
    fitted = fit(form(features[:300]), codes[:300], settings)
    scores = fitted.scores(form(features[300:]))
    right = fitted.decide(scores) & as_targets(codes).positives.toarray()[300:]
    commonest = np.mean([np.bincount(column).max() for column in codes[300:].T]) / 200
    assert right.sum() / codes[300:].size > commonest + 0.05
    [model] = fitted.members[0].models
    model.estimators = third_party.load_estimators(third_party.dump_estimators(model.estimators))
    np.testing.assert_array_equal(fitted.scores(form(features[300:])), scores)


def test_kinds_that_measure_distances_ignore_the_features_units():
    features, codes = linked_classes()
    stretched = features * [1e4, 1, 1, 1, 1, 1e-3]
    settings = {"method": "binary_relevance", "base.kind": "svm"}
    plain, odd = (fit(matrix, codes, settings).scores(matrix) for matrix in (features, stretched))
    np.testing.assert_allclose(odd, plain, atol=0.01)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    "reference",
    [
        RandomForestClassifier(7, random_state=0),
        ExtraTreesClassifier(7, min_samples_leaf=5, random_state=0),
        RandomForestClassifier(7, class_weight="balanced", random_state=0),
        RandomForestClassifier(7, min_samples_split=1000, random_state=0),  # roots are leaves
    ],
)
def test_a_flat_forest_grown_in_lots_equals_scikit_learns(reference, form, monkeypatch):
    monkeypatch.setattr(forest, "GROWN_CELLS", 4000)
    monkeypatch.setattr(forest, "DESCENT_PAIRS", 500)
    features, codes = linked_classes()
    arrays = forest.grow(clone(reference), form(features), codes[:, 2])
    expected = clone(reference).fit(form(features), codes[:, 2]).predict_proba(features + 0.1)
    np.testing.assert_array_equal(forest.probabilities(arrays, form(features + 0.1), 4), expected)


@pytest.mark.parametrize(
    ("base", "message"),
    [
        ({"kind": "forest"}, "Choose logistic, dense, svm"),
        ({"kind": "sklearn.nothing.SVC"}, "cannot be"),
        ({"kind": "sklearn.svm.SVR"}, "not a classifier"),
        ({"kind": "svm", "params": {"depth": 3}}, "depth"),
        ({"kind": "svm", "params": {"C": -1}}, "'C' parameter"),
        ({"params": {"C": 0}}, "base.params.C must be"),
        ({"params": {"penalty": "l1"}}, "it has C, tol, max_iter"),
        ({"kind": "dense", "params": {"epochs": 0}}, "base.params.epochs cannot be 0"),
    ],
)
def test_a_bad_base_model_is_refused_before_any_work(base, message):
    with pytest.raises(UserError, match=message):
        method_of(load_recipe("ecc", {"base": base})).learner()


def test_a_recipe_imports_nothing_outside_the_known_libraries(tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text("class Model: ...\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match="from Python"):
        method_of(load_recipe("ecc", {"base.kind": "my_models.Model"})).learner()
    assert "my_models" not in sys.modules


def double(features):
    return 2 * features


def test_a_users_own_function_is_neither_stored_nor_loaded():
    third_party.dump_estimators([make_pipeline(StandardScaler(), CalibratedClassifierCV(SVC()))])
    own = make_pipeline(FunctionTransformer(double), SVC())
    with pytest.raises(UserError, match=r"test_base_models\.double"):
        third_party.dump_estimators([own])
    with pytest.raises(UserError, match="not safe to load"):
        third_party.load_estimators(skops.io.dumps([own]))
    with pytest.raises(UserError, match="damaged"):
        third_party.load_estimators(b"cut short")


@pytest.mark.parametrize(
    ("base", "message"),
    [
        ({"kind": "knn", "params": {"n_neighbors": 5000}}, "n_neighbors is 5,000.*only 400 rows"),
        ({"kind": "knn", "params": {"metric": "haversine"}}, "cannot learn from this data"),
        ({"kind": "svm", "params": {"kernel": "precomputed"}}, "cannot learn from this data"),
        ({"kind": "lightgbm", "params": {"num_leaves": 1}}, "cannot learn from this data"),
        ({"kind": "random_forest", "params": {"max_samples": 10**40}}, "cannot learn from"),
    ],
)
def test_parameters_that_do_not_suit_the_data_are_named(base, message):
    with pytest.raises(UserError, match=message):
        fit(*linked_classes(), {"method": "chain", "base": base})


def test_a_base_model_that_scores_nan_is_a_failure():
    constant = np.ones((40, 2))
    settings = {"method": "chain", "base.kind": "sklearn.naive_bayes.GaussianNB"}
    with np.errstate(all="ignore"), pytest.raises(UserError, match="not numbers"):
        fit(constant, np.tile([[0, 1], [1, 0]], (20, 1)), settings).scores(constant)


def test_as_many_classes_as_rows_print_no_warning(recwarn):
    codes = np.c_[np.arange(60) // 2 + np.arange(60) % 2 * 30, np.arange(60) % 2]
    trees = {"kind": "extra_trees", "params": {"n_estimators": 3}}
    fit(linked_classes(rows=60)[0], codes, {"method": "powerset", "base": trees})
    assert not recwarn.list
