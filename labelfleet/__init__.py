"""labelfleet's Python API. Each name is imported at its first use, so commands start quickly."""

import importlib
from typing import Any

_MODULES = {
    "orchestrator.workflows.api": ("train", "cross_validate", "sweep", "finetune"),
    "orchestrator.workflows.run": ("load", "Run"),
    "orchestrator.workflows.estimators.featurizer": ("ImageFeaturizer",),
    "orchestrator.workflows.estimators.classifiers": (
        "LabelClusterClassifier",
        "BinaryRelevance",
        "LabelPowerset",
        "SuperClassClassifier",
        "ClassifierChainEnsemble",
    ),
    "workers.errors": ("UserError",),
}
__all__ = [name for names in _MODULES.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
