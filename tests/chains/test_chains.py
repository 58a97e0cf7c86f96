"""Chains against scikit-learn's, and against loops written out by hand."""

import itertools

import numpy as np
import pytest
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.multioutput import ClassifierChain
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from labelfleet import BinaryRelevance, ClassifierChainEnsemble
from labelfleet.workers.errors import UserError
from tests.chains.data import as_targets, fit, linked_classes, linked_tags


def one_chain(estimator, **settings):
    return ClassifierChainEnsemble(estimator, **{"n_chains": 1, "order": "given"} | settings)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize(
    "estimator",
    [
        LogisticRegression(),
        SVC(),
        RandomForestClassifier(10, random_state=0),
        KNeighborsClassifier(4),  # with ties
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_predicts_exactly_what_scikit_learns_chain_does(estimator, form):
    features, tags = linked_tags(rows=600)
    train, test, order = form(features[:300]), form(features[300:]), [3, 0, 4, 2, 1]
    theirs = ClassifierChain(estimator, order=order).fit(train, tags[:300])
    ours = one_chain(estimator, order=order).fit(train, tags[:300])
    np.testing.assert_array_equal(ours.predict(test), theirs.predict(test))
    if hasattr(estimator, "predict_proba"):
        np.testing.assert_allclose(ours.predict_proba(test), theirs.predict_proba(test), atol=1e-6)


@pytest.mark.parametrize("inputs", ["true_labels", "predictions"])
def test_multi_class_links_with_blanks_match_a_plain_loop(inputs):
    features, codes = linked_classes()
    blank = np.random.default_rng(0).random(codes.shape) < 0.25
    seen, unseen, expected = features, features + 0.3, []
    for column, unknown in zip(codes.T, blank.T, strict=True):
        link = LogisticRegression().fit(seen[~unknown], column[~unknown])
        fed = np.where(unknown | (inputs == "predictions"), link.predict(seen), column)
        expected.append(link.predict(unseen))
        one_hot = np.eye(column.max() + 1)
        seen, unseen = np.c_[seen, one_hot[fed]], np.c_[unseen, one_hot[expected[-1]]]
    chain = one_chain(LogisticRegression(), chain_inputs=inputs)
    chain.fit(features, np.where(blank, np.nan, codes))
    np.testing.assert_array_equal(chain.predict(features + 0.3), np.transpose(expected))


def test_out_of_fold_inputs_keep_a_link_from_trusting_a_memorised_label():
    random = np.random.default_rng(0)
    features = random.normal(size=(300, 4))
    tags = np.repeat(random.integers(0, 2, (300, 1)), 2, axis=1)  # twins, and pure noise

    def trust(inputs, groups=None):
        chain = one_chain(DecisionTreeClassifier(), chain_inputs=inputs, random_state=0)
        chain.fit(np.repeat(features, 3, axis=0), np.repeat(tags, 3, axis=0), groups)
        return chain.model_.members[0].models[0].estimators[1].feature_importances_[-1]

    assert trust("predictions") == 1
    assert trust("out_of_fold") > 0.4  # copies of a row give it away
    assert trust("out_of_fold", np.repeat(np.arange(300), 3)) < 0.15


@pytest.mark.parametrize("problem", [linked_tags, linked_classes])
def test_a_wide_beam_finds_the_likeliest_path(problem):
    features, codes = problem()
    is_tags, widths = codes.max() == 1, codes.max(axis=0) + 1
    chain = one_chain(LogisticRegression(), beam=32).fit(features, codes)
    paths = np.array(list(itertools.product(*map(range, widths))))
    likelihood = np.zeros((len(paths), len(features)))
    for number, path in enumerate(paths):
        inputs = features
        links = chain.model_.members[0].models[0].estimators
        for link, code, width in zip(links, path, widths, strict=True):
            likelihood[number] += link.predict_log_proba(inputs)[:, code]
            answer = [code] if is_tags else np.eye(width)[code]
            inputs = np.c_[inputs, np.tile(answer, (len(inputs), 1))]
    best = paths[likelihood.argmax(axis=0)]
    np.testing.assert_array_equal(chain.predict(features), best)
    assert (one_chain(LogisticRegression()).fit(features, codes).predict(features) != best).any()
    built_in = one_chain(None, beam=32).fit(features, codes).predict(features)
    assert (built_in == best).all(axis=1).mean() > 0.95


def test_chains_beat_independent_models_on_dependent_labels():
    features, tags = linked_tags(rows=4000)
    chains, alone = ClassifierChainEnsemble(beam=4, random_state=0), BinaryRelevance()
    ours, theirs = (
        model.fit(features[:1000], tags[:1000]).score(features[1000:], tags[1000:])
        for model in (chains, alone)
    )
    assert ours > theirs + 0.03


def test_the_majority_decides_and_the_mean_probability_breaks_ties():
    features, tags = linked_tags()
    fitted = fit(features, tags, {"method": "ecc", "chains.count": 4, "chains.vote": "majority"})
    [member] = fitted.members
    each = np.zeros((4, *tags.shape))
    for scores, model, order in zip(each, member.models, member.columns, strict=True):
        scores[:, order] = member.learner.score(model, fitted.schema.select(order), features, "cpu")
    votes = (each > 0.5).sum(axis=0)
    assert (votes == 2).any()
    expected = np.where(votes == 2, each.mean(axis=0) > 0.5, votes > 2)
    np.testing.assert_array_equal(fitted.decide(fitted.scores(features)), expected)


def test_each_chain_has_its_own_order_rows_and_features():
    features, tags = linked_tags()
    ensemble = ClassifierChainEnsemble(KNeighborsClassifier(), row_rate=0.5, col_rate=0.25)
    models = ensemble.set_params(random_state=0).fit(features, tags).model_.members[0].models
    assert len(set(map(tuple, ensemble.orders_))) > 5
    assert len({tuple(model.arrays["feature_columns"]) for model in models}) > 5
    assert {model.estimators[0]._fit_X.shape for model in models} == {(200, 2)}
    assert ensemble.predict(features).shape == tags.shape


@pytest.mark.parametrize("estimator", [None, "svm", "extra_trees"])
@pytest.mark.parametrize("inputs", ["true_labels", "out_of_fold"])
def test_a_class_missing_from_a_subsample_keeps_its_place(estimator, inputs):
    features, _ = linked_tags(rows=40)
    y = np.array([["same", "usual", "a"]] * 40, object)
    y[0, 1], y[20:, 2] = "rare", "b"
    params = {"n_estimators": 3} if estimator == "extra_trees" else None
    ensemble = ClassifierChainEnsemble(
        estimator, n_chains=4, row_rate=0.3, chain_inputs=inputs, base_params=params, random_state=0
    )
    chances = ensemble.fit(features, y).predict_proba(features)
    assert [one.shape for one in chances] == [(40, 1), (40, 2), (40, 2)]
    np.testing.assert_allclose([one.sum(axis=1) for one in chances], 1, atol=1e-5)
    assert (ensemble.predict(features)[1:, :2] == ["same", "usual"]).all()


def test_held_out_answers_reach_no_model_through_a_warm_start():
    features, tags = linked_tags(rows=120, width=60)
    settings = {"method": "ecc", "chains.count": 4, "base.params.tol": 0.5}
    valid = np.arange(120) >= 80
    flipped = np.where(valid[:, None], 1 - tags, tags)
    first, second = (
        fit(features, y, settings, validate=True, valid=valid) for y in (tags, flipped)
    )
    np.testing.assert_array_equal(first.held_out.scores, second.held_out.scores)


def test_cross_validated_scores_of_noise_are_at_chance():
    random = np.random.default_rng(0)
    features, tags = random.normal(size=(300, 200)), random.integers(0, 2, (300, 4))
    settings = {"method": "ecc", "chains.count": 4, "base.params.tol": 0.5}
    held = fit(features, tags, settings, validate=True).held_out
    assert len(held.rows) == 300
    assert abs(np.mean((held.scores > 0.5) == tags[held.rows]) - 0.5) < 0.06


@pytest.mark.parametrize("kind", ["logistic", "sklearn.svm.SVC"])
def test_ray_agrees_with_the_local_engine(ray_engine, kind):
    features, codes = linked_classes(rows=150)
    settings = {"method": "ecc", "chains.count": 4, "chains.row_rate": 0.8, "base.kind": kind}
    here, there = (fit(features, codes, settings, one, validate=True) for one in (None, ray_engine))
    np.testing.assert_allclose(there.scores(features), here.scores(features), atol=1e-4)


@pytest.mark.parametrize(
    ("order", "fault"),
    [("y0,y1", "'y2' is missing"), ("y0,y1,z", "'z' is no target"), ("y0,y1,y2,y0", "twice")],
)
def test_a_wrong_order_is_explained(order, fault):
    with pytest.raises(UserError, match=fault):
        fit(*linked_classes(), {"method": "chain", "chains.order": order})


def test_too_many_labels_for_a_chain_are_refused():
    tags = np.tile(np.eye(20, dtype=np.int8), 250)
    assert as_targets(tags).schema.is_tags
    with pytest.raises(UserError, match="at most 4,096 labels"):
        fit(np.ones((20, 2)), tags, {"method": "ecc"})
