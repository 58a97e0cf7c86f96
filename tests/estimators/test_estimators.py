"""The estimators as a scikit-learn user meets them."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from labelfleet import (
    BinaryRelevance,
    ClassifierChainEnsemble,
    LabelClusterClassifier,
    LabelPowerset,
    SuperClassClassifier,
)
from labelfleet.workers.errors import UserError
from tests.chains.data import linked_classes, linked_tags

every_estimator = pytest.mark.parametrize(
    "kind",
    [
        BinaryRelevance,
        LabelPowerset,
        SuperClassClassifier,
        ClassifierChainEnsemble,
        LabelClusterClassifier,
    ],
)


@every_estimator
def test_answers_come_in_the_users_names_types_and_order(kind):
    X = pd.DataFrame(np.random.default_rng(0).uniform(-3, 3, (300, 3)), columns=["a", "b", "c"])
    y = pd.DataFrame(
        {
            "size": np.array([30, 4, 100])[np.digitize(X.a, [-1, 1])],
            "colour": np.where(X.b > 0, "red", "green"),
            "new": X.c > 0,
        }
    )
    gappy = y.astype({"size": "Int64"})
    gappy.loc[:5, "size"], gappy.loc[6:10, "colour"], gappy.loc[11, "colour"] = pd.NA, None, ""
    model = pickle.loads(pickle.dumps(kind(random_state=0).fit(X, gappy)))
    assert [c.tolist() for c in model.classes_] == [[4, 30, 100], ["green", "red"], [False, True]]
    assert model.target_names_.tolist() == ["size", "colour", "new"]
    assert (model.predict(X) == y.to_numpy()).mean(axis=0).min() > 0.9
    assert [one.shape for one in model.predict_proba(X)] == [(300, 3), (300, 2), (300, 2)]
    assert model.score(X, gappy) >= model.score(X, y) > 0.8


@every_estimator
def test_sparse_tags_come_back_sparse(kind):
    X, y = linked_tags()
    model = kind(random_state=0).fit(sparse.coo_matrix(X), sparse.csr_matrix(y))
    predicted = model.predict(sparse.csc_array(X))
    assert isinstance(predicted, sparse.csr_matrix)
    assert (predicted.toarray() == y).mean() > 0.68
    assert model.score(X, sparse.csr_matrix(y)) == accuracy_score(y, predicted.toarray())
    assert model.score(X, y) == accuracy_score(y, predicted.toarray())


def test_sparse_and_dense_features_agree():
    X, y = linked_classes()
    model = ClassifierChainEnsemble(base_params={"tol": 1e-4}, vote="average", random_state=0)
    dense = np.hstack(model.fit(X, y).predict_proba(X))
    found = np.hstack(model.fit(sparse.csr_array(X), y).predict_proba(sparse.csr_array(X)))
    np.testing.assert_allclose(found, dense, atol=0.002)


def test_a_blank_tag_is_not_read_as_absent():
    X, tags = linked_tags()
    y = tags.astype(float)
    y[:250, 1] = np.nan
    ours = BinaryRelevance().fit(X, y).predict_proba(X)[:, 1]
    theirs = LogisticRegression().fit(X[250:], tags[250:, 1]).predict_proba(X)[:, 1]
    np.testing.assert_allclose(ours, theirs, atol=0.02)


def test_constant_tags_keep_their_columns():
    X, y = linked_tags()
    y[:, 1], y[:, 3] = 0, 1
    predicted = ClassifierChainEnsemble(random_state=0).fit(X, y).predict(X)
    np.testing.assert_array_equal(predicted[:, [1, 3]], y[:, [1, 3]])


def test_works_in_pipelines_searches_and_scorers():
    X, y = linked_tags()
    chains = ClassifierChainEnsemble(LogisticRegression(), n_chains=2, random_state=0)
    grid = {"classifierchainensemble__estimator__C": [1e-6, 1.0]}
    search = GridSearchCV(make_pipeline(StandardScaler(), chains), grid, scoring="f1_micro", cv=2)
    assert list(search.fit(X, y).best_params_.values()) == [1.0]
    assert cross_val_score(BinaryRelevance(), X, y[:, :2], scoring="roc_auc", cv=2).min() > 0.65
    assert cross_val_predict(BinaryRelevance(), X, y, method="predict_proba", cv=2).shape == y.shape


def test_optimize_tunes_the_decisions():
    X, y = linked_tags()
    plain, eager = (BinaryRelevance(optimize=goal, random_state=0) for goal in (None, "recall"))
    assert eager.fit(X, y).predict(X).sum() > 1.3 * plain.fit(X, y).predict(X).sum()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_chains": 0}, "n_chains cannot be 0"),
        ({"row_rate": 1.5}, "row_rate cannot be 1.5"),
        ({"chain_inputs": "truth"}, "chain_inputs cannot be 'truth'.*true_labels"),
        ({"input_folds": 5}, "set chain_inputs=out_of_fold"),
        ({"order": [0, 1, 2, 3, 9]}, "'9' is no target"),
        ({"estimator": StandardScaler()}, "not a classifier"),
        ({"estimator": LogisticRegression(), "base_params": {"C": 2}}, "set them on estimator"),
    ],
)
def test_a_bad_parameter_is_named(settings, message):
    with pytest.raises(UserError, match=message):
        ClassifierChainEnsemble(**settings).fit(*linked_tags())


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([["a", None], ["b", None]], "blank in every row"),
        ([["a", 1], [2, 1]], "mixes text and numbers"),
        ([["cat", "dog"], ["cat"]], "MultiLabelBinarizer"),
        ([{"cat", "dog"}, {"cat"}], "MultiLabelBinarizer"),
    ],
)
def test_a_bad_y_is_explained(y, message):
    with pytest.raises(UserError, match=message):
        BinaryRelevance().fit([[0.0], [1.0]], y)
