"""labelfleet's Python API. Each name is imported at its first use, so commands start quickly."""

import importlib
from typing import Any

from labelfleet.orchestrator.config.options import with_keywords
from labelfleet.workers.errors import UserError

# The modules under `workflows`. A command's function takes each of its flags as a keyword.
_COMMANDS = {
    "train": "training",
    "cross_validate": "cross_validation",
    "sweep": "sweeps.sweeping",
    "finetune": "finetuning.tuning",
    "compare": "comparing",
    "review": "reviewing",
}
_MODULES = _COMMANDS | {
    "load": "run",
    "Run": "run",
    "ImageFeaturizer": "estimators.featurizer",
    "LabelClusterClassifier": "estimators.classifiers",
    "BinaryRelevance": "estimators.classifiers",
    "LabelPowerset": "estimators.classifiers",
    "SuperClassClassifier": "estimators.classifiers",
    "ClassifierChainEnsemble": "estimators.classifiers",
}
__all__ = ["UserError", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.orchestrator.workflows.{_MODULES[name]}")
    found = getattr(module, name)
    return globals().setdefault(name, with_keywords(found) if name in _COMMANDS else found)


def __dir__() -> list[str]:
    return __all__
