"""labelfleet's Python API. Each name is imported at its first use, so commands start quickly."""

import importlib
from typing import Any

_HOMES = {
    "train": "orchestrator.training",
    "cross_validate": "orchestrator.cross_validation",
    "sweep": "orchestrator.sweeps.sweeping",
    "finetune": "orchestrator.finetuning.tuning",
    "load": "orchestrator.runs.manifest",
    "UserError": "workers.errors",
    "ImageFeaturizer": "orchestrator.features.transformer",
    "LabelClusterClassifier": "orchestrator.estimators",
    "BinaryRelevance": "orchestrator.estimators",
    "LabelPowerset": "orchestrator.estimators",
    "SuperClassClassifier": "orchestrator.estimators",
    "ClassifierChainEnsemble": "orchestrator.estimators",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
