"""From a recipe's `base` section, or an estimator, to a base model."""

import importlib
import math
import re
from typing import Any

import joblib
import pydantic

from labelfleet.orchestrator.config import chains
from labelfleet.orchestrator.config.recipe import Head
from labelfleet.workers.chains.classifiers import Classifier, Dense
from labelfleet.workers.chains.links import Base
from labelfleet.workers.chains.logistic import Logistic
from labelfleet.workers.chains.solver import Settings
from labelfleet.workers.errors import UserError

# Each link gets one thread: the units already fill the cores.
SHORT_NAMES: dict[str, tuple[str, dict[str, Any]]] = {
    "svm": ("sklearn.svm.SVC", {}),
    "linear_svm": ("sklearn.svm.LinearSVC", {}),
    "knn": ("sklearn.neighbors.KNeighborsClassifier", {}),
    "random_forest": ("sklearn.ensemble.RandomForestClassifier", {}),
    "extra_trees": ("sklearn.ensemble.ExtraTreesClassifier", {}),
    "gradient_boosting": ("sklearn.ensemble.HistGradientBoostingClassifier", {}),
    "lightgbm": ("lightgbm.LGBMClassifier", {"n_jobs": 1, "verbose": -1}),
    "xgboost": ("xgboost.XGBClassifier", {"n_jobs": 1}),
    "catboost": (
        "catboost.CatBoostClassifier",
        {"thread_count": 1, "verbose": False, "allow_writing_files": False},
    ),
}
MEASURE_DISTANCES = ("svm", "linear_svm", "knn")
# A recipe may come from someone else's run folder, so it can name only these libraries' classes.
IMPORT_PATH = re.compile(r"(sklearn\.(?!conftest)[a-z][a-z_]*|lightgbm|xgboost|catboost)\.[A-Z]\w*")
DENSE_PARAMS = ("hidden", "dropout", "epochs", "patience", "batch_size", "learning_rate")


def base_model(section: chains.Base, estimator: Any = None) -> Base:
    if estimator is None and section.kind == "logistic":
        return Logistic(_solver_settings(section.params))
    if estimator is None and section.kind == "dense":
        return Dense(_dense_settings(section.params))
    prototype = _checked(_construct(section) if estimator is None else estimator)
    return Classifier(prototype, joblib.hash(prototype), section.bins)


def _solver_settings(params: dict[str, Any]) -> Settings:
    _check_names("logistic", params, ("C", "tol", "max_iter"))
    values: dict[str, Any] = {}
    for name, value in params.items():
        try:
            number = float(value)  # YAML reads 1e-3 as text
        except (TypeError, ValueError):
            number = math.nan
        if not 1e-12 <= number <= 1e12:
            raise UserError(f"base.params.{name} must be from 1e-12 to 1e12, not {value!r}.")
        values[name] = math.ceil(number) if name == "max_iter" else number
    return Settings(**values)


def _dense_settings(params: dict[str, Any]) -> dict[str, Any]:
    _check_names("dense", params, DENSE_PARAMS)
    try:
        return Head(**params).model_dump(include=set(DENSE_PARAMS))
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise UserError(
            f"base.params.{problem['loc'][0]} cannot be {problem['input']!r}: {problem['msg']}."
        ) from error


def _check_names(kind: str, params: dict[str, Any], known: tuple[str, ...]) -> None:
    for name in params:
        if name not in known:
            raise UserError(f"base.kind={kind} has no parameter {name}; it has {', '.join(known)}.")


def _construct(section: chains.Base) -> Any:
    path, defaults = SHORT_NAMES.get(section.kind, (section.kind, {}))
    module, _, name = path.rpartition(".")
    kind = None
    if IMPORT_PATH.fullmatch(path):
        try:
            kind = getattr(importlib.import_module(module), name, None)
        except ImportError as error:
            if not module.startswith("sklearn"):
                raise UserError(f"base.kind={section.kind} needs: pip install {module}") from error
    if not isinstance(kind, type) or not (hasattr(kind, "fit") and hasattr(kind, "get_params")):
        raise UserError(
            f"base.kind cannot be {section.kind!r}. Choose logistic, dense, "
            f"{', '.join(SHORT_NAMES)}, or a classifier of scikit-learn by its path, such as "
            "sklearn.naive_bayes.GaussianNB. Pass any other classifier from Python."
        )
    params = {key: _number(value) for key, value in section.params.items()}
    try:
        return kind(**defaults | params)
    except TypeError as error:
        raise UserError(f"base.params do not fit {name}: {error}.") from error


def _number(value: Any) -> Any:
    is_exponent = isinstance(value, str) and re.fullmatch(r"[-+]?\d+\.?\d*[eE][-+]?\d+", value)
    return float(value) if is_exponent else value


def _checked(estimator: Any) -> Any:
    """An unfitted copy of a classifier whose parameters are valid."""
    from sklearn.base import clone, is_classifier

    name = type(estimator).__name__
    try:
        prototype = clone(estimator)
        if hasattr(prototype, "_parameter_constraints"):
            prototype._validate_params()
    except (TypeError, ValueError) as error:
        raise UserError(f"The base model {name} cannot be used: {error}") from error
    has_tags = hasattr(prototype, "__sklearn_tags__")
    if not hasattr(prototype, "predict") or (has_tags and not is_classifier(prototype)):
        raise UserError(f"The base model {name} is not a classifier; choose one that is.")
    return prototype
