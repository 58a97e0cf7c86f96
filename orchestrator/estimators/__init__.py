"""The methods as scikit-learn estimators, on the same pipeline as the commands."""

from orchestrator.estimators.classifiers import (
    BinaryRelevance,
    ClassifierChainEnsemble,
    LabelClusterClassifier,
    LabelPowerset,
    SuperClassClassifier,
)

__all__ = [
    "BinaryRelevance",
    "ClassifierChainEnsemble",
    "LabelClusterClassifier",
    "LabelPowerset",
    "SuperClassClassifier",
]
