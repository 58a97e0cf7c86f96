"""Label powersets and super-classes."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from labelfleet import LabelPowerset, SuperClassClassifier
from labelfleet.workers.errors import UserError
from tests.chains.data import linked_classes, linked_tags


@pytest.mark.parametrize("problem", [linked_tags, linked_classes])
def test_powerset_is_one_classifier_of_the_seen_combinations(problem):
    features, codes = problem()
    seen, numbers = np.unique(codes, axis=0, return_inverse=True)
    reference = LogisticRegression(tol=1e-8, max_iter=1000)
    expected = seen[reference.fit(features, numbers).predict(features)]
    ours = LabelPowerset(reference).fit(features, codes)
    np.testing.assert_array_equal(ours.predict(features), expected)
    built_in = LabelPowerset(base_params={"tol": 1e-4}).fit(features, codes)
    np.testing.assert_array_equal(built_in.predict(features), expected)


def test_probabilities_are_marginals_wherever_those_agree_with_the_combination():
    features, tags = linked_tags()
    seen, numbers = np.unique(tags, axis=0, return_inverse=True)
    reference = LogisticRegression(tol=1e-8, max_iter=1000)
    marginals = reference.fit(features, numbers).predict_proba(features) @ seen
    ours = LabelPowerset(reference).fit(features, tags)
    agree = (marginals > 0.5) == ours.predict(features)
    assert 0.8 < agree.mean() < 1
    np.testing.assert_allclose(ours.predict_proba(features)[agree], marginals[agree], atol=1e-4)
    np.testing.assert_allclose(ours.predict_proba(features)[~agree], 0.5, atol=1e-3)


def test_rows_with_a_blank_form_no_combination(caplog):
    features, tags = linked_tags()
    y = tags.astype(float)
    y[300:, 2] = np.nan
    blanks, complete = (
        LabelPowerset(LogisticRegression()).fit(features[:rows], y[:rows]) for rows in (400, 300)
    )
    np.testing.assert_allclose(blanks.predict_proba(features), complete.predict_proba(features))
    assert "leaves out 100 of 400 rows" in caplog.text
    y[:300, 0] = np.nan
    with pytest.raises(UserError, match="every row has one"):
        LabelPowerset().fit(features, y)


def planted(seed):
    """All targets follow one feature. Only 0, 2 and 4, and 1 and 5, share noise as well."""
    random = np.random.default_rng(seed)
    features, shared = random.normal(size=(800, 3)), random.normal(size=(800, 3))
    noise = shared[:, [0, 1, 0, 2, 0, 1]] + 0.4 * random.normal(size=(800, 6))
    return features, np.digitize(2 * features[:, :1] + noise, [-1, 1])


@pytest.mark.parametrize("seed", range(3))
def test_super_classes_follow_dependence_given_the_features(seed):
    features, codes = planted(seed)
    assert np.corrcoef(codes.T).min() > 0.5  # plain correlation would join them all
    for y in (codes, codes == 2):
        found = SuperClassClassifier(random_state=0).fit(features, y).groups_
        assert found == [[0, 2, 4], [1, 5], [3]]


def test_rare_independent_labels_stay_apart():
    random = np.random.default_rng(0)
    features, tags = random.normal(size=(1500, 5)), random.random((1500, 60)) < 0.01
    assert len(SuperClassClassifier(random_state=0).fit(features, tags).groups_) == 60


@pytest.mark.parametrize("cap", [{"max_size": 2}, {"max_combinations": 9}])
def test_a_group_stays_within_its_caps(cap):
    groups = SuperClassClassifier(**cap, random_state=0).fit(*planted(0)).groups_
    assert sorted(map(len, groups)) == [1, 1, 2, 2]


def test_a_gappy_target_does_not_cost_its_partners_their_rows():
    features, codes = planted(0)
    y = codes.astype(float)
    y[::2, 5] = np.nan
    assert [1] in SuperClassClassifier(random_state=0).fit(features, y).groups_
