"""scikit-learn's own checks of an estimator."""

import numpy as np
from sklearn.utils.estimator_checks import check_classifier_multioutput, parametrize_with_checks

from labelfleet import (
    BinaryRelevance,
    ClassifierChainEnsemble,
    LabelClusterClassifier,
    LabelPowerset,
    SuperClassClassifier,
)


def cannot_apply(estimator):
    if not isinstance(estimator, LabelClusterClassifier):
        return {}
    return {
        "check_classifier_multioutput": "it expects a threshold of 0.5, and this one is tuned",
        "check_methods_subset_invariance": "float32 products round by the size of the batch",
    }


@parametrize_with_checks(
    [
        BinaryRelevance(random_state=0),
        LabelPowerset(random_state=0),
        SuperClassClassifier(random_state=0),
        ClassifierChainEnsemble(n_chains=4, random_state=0),
        LabelClusterClassifier(random_state=0),
    ],
    expected_failed_checks=cannot_apply,
)
def test_scikit_learn_check(estimator, check):
    check(estimator)


def test_label_clusters_pass_that_check_with_a_fixed_threshold():
    check_classifier_multioutput(
        "LabelClusterClassifier", LabelClusterClassifier(threshold=0.5, random_state=0)
    )


def test_label_clusters_score_a_row_alone_as_in_a_batch_to_within_rounding():
    x = 3 * np.random.default_rng(0).random((20, 3))
    model = LabelClusterClassifier(random_state=0).fit(x, x[:, 0].astype(int))
    alone = np.vstack([model.predict_proba(row[None]) for row in x])
    np.testing.assert_allclose(alone, model.predict_proba(x), atol=1e-4)
