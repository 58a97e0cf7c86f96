"""Other libraries' fitted classifiers as bytes, through skops: no pickle, and no code to run."""

import importlib
import re
import zipfile
from collections.abc import Sequence
from typing import Any

from labelfleet.workers.errors import UserError

LIBRARIES = {
    "sklearn": "scikit-learn",
    "lightgbm": "lightgbm",
    "xgboost": "xgboost",
    "catboost": "catboost",
}
# What fitted classifiers hold, beyond the estimators and arrays that skops trusts itself.
TRUSTED = re.compile(
    r"""collections\.OrderedDict
    | scipy\.sparse\._csr\.csr_(array|matrix)
    | lightgbm\.(basic\.Booster | sklearn\.LGBMClassifier)
    | xgboost\.(core\.Booster | sklearn\.XGB(RF)?Classifier)
    | catboost\.core\.CatBoostClassifier
    | sklearn\.(
        tree\._tree\.Tree
        | calibration\._(Sigmoid|Temperature)(Calibration|Scaling)
        | calibration\._CalibratedClassifier
        | ensemble\._hist_gradient_boosting\.predictor\.TreePredictor
        | feature_selection\._univariate_selection\.(f_classif|chi2)
        | feature_selection\._mutual_info\.mutual_info_classif
        | gaussian_process\._gpc\._BinaryGaussianProcessClassifierLaplace
        | gaussian_process\.kernels\.(RBF|Matern|DotProduct|ConstantKernel|WhiteKernel|Sum|Product)
        | metrics\._dist_metrics\.(Euclidean|Manhattan|Minkowski|Chebyshev)Distance(32|64)
        | metrics\._scorer\._PassthroughScorer
        | model_selection\._split\.(Stratified)?KFold
        | neighbors\.(_kd_tree\.KDTree | _ball_tree\.BallTree)
        | neural_network\._stochastic_optimizers\.(Adam|SGD)Optimizer
        | utils\._bunch\.Bunch
    )""",
    re.VERBOSE,
)


def dump_estimators(estimators: Sequence[Any]) -> bytes:
    """Refuses what `load_estimators` would refuse."""
    import skops.io  # takes seconds, so only runs with such models pay for it

    try:
        data = skops.io.dumps(list(estimators), compression=zipfile.ZIP_DEFLATED, compresslevel=1)
        refused = [name for name in _extra_types(data) if not TRUSTED.fullmatch(name)]
    except TypeError as error:
        refused = [str(error)]
    if refused:
        raise UserError(
            f"A run cannot store this base model, because loading it would run other code: "
            f"{', '.join(refused)}. Use a classifier of {', '.join(LIBRARIES.values())}, or fit "
            "one of labelfleet's estimators in Python and pickle it."
        )
    return bytes(data)


def load_estimators(data: bytes) -> list[Any]:
    import skops.io

    try:
        types = _extra_types(data)
        if refused := [name for name in types if not TRUSTED.fullmatch(name)]:
            raise UserError(f"The run holds types that are not safe to load: {', '.join(refused)}.")
        return list(skops.io.loads(data, trusted=types))
    except ImportError as error:
        raise UserError(f"This run's base model needs: pip install {error.name}") from error
    except (zipfile.BadZipFile, KeyError, TypeError) as error:
        raise UserError(f"The run's base models are damaged ({error}); train it again.") from error


def library_versions(estimators: Sequence[Any]) -> dict[str, str]:
    """The versions of the libraries that must read `estimators` back."""
    if not estimators:
        return {}
    modules = {"sklearn", *(type(one).__module__.partition(".")[0] for one in estimators)}
    return {
        LIBRARIES[module]: importlib.import_module(module).__version__
        for module in sorted(modules & set(LIBRARIES))
    }


def _extra_types(data: bytes) -> list[str]:
    import skops.io

    return list(skops.io.get_untrusted_types(data=data))
