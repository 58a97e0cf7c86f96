"""scikit-learn's own checks of an estimator."""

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
    return {"check_classifier_multioutput": "it expects a threshold of 0.5, and this one is tuned"}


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
