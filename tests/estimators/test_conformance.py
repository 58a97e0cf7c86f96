"""scikit-learn's own checks of an estimator."""

from sklearn.utils.estimator_checks import parametrize_with_checks

from orchestrator.estimators import (
    BinaryRelevance,
    ClassifierChainEnsemble,
    LabelClusterClassifier,
    LabelPowerset,
    SuperClassClassifier,
)


@parametrize_with_checks(
    [
        BinaryRelevance(),
        LabelPowerset(),
        SuperClassClassifier(),
        ClassifierChainEnsemble(n_chains=4),
        LabelClusterClassifier(),
    ]
)
def test_scikit_learn_check(estimator, check):
    check(estimator)
