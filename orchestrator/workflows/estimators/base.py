"""What the estimators share: checking input, running the pipeline, and shaping its output."""

import numbers
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from labelfleet.orchestrator.config.loading import load_recipe
from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.engines.selection import Engines
from labelfleet.orchestrator.features.tables.encoding import matrix_digests
from labelfleet.orchestrator.pipeline.fitting import fit_model
from labelfleet.orchestrator.pipeline.splitting import RowConstraints, join_groups, repeated_rows
from labelfleet.orchestrator.scoring.cells import UNSCORED, dense
from labelfleet.orchestrator.scoring.ranking import best_cells
from labelfleet.orchestrator.workflows.estimators.labels import Coding
from labelfleet.workers.errors import UserError, options_named
from labelfleet.workers.features import Features, Matrix
from labelfleet.workers.units import SCORING_ROWS


class PipelineClassifier(MultiOutputMixin, ClassifierMixin, BaseEstimator):
    """A subclass names its method, and the recipe key of each of its parameters."""

    _method: ClassVar[str]
    _keys: ClassVar[dict[str, str]] = {}
    _always_validates: ClassVar[bool] = False

    optimize: str | None
    engine: str | None
    gpus_per_task: float | None
    random_state: Any

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Learn from X (rows, features) and y: (rows, labels) of 0 and 1, or classes.

        A blank in y (None, NaN or "") is unknown. Rows with one value of `groups` stay on one
        side of any split that is made for tuning or for out-of-fold inputs.
        """
        if y is None:
            raise UserError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        matrix = self._matrix(X, reset=True)
        coding, targets = Coding.of(y)
        check_consistent_length(matrix, targets.positives, groups)
        recipe = self._recipe(coding)
        validate = self._always_validates or self.optimize is not None
        copies = repeated_rows(matrix_digests(matrix)) if validate else None
        rows = RowConstraints(join_groups(len(targets), groups, copies), validate=validate)
        with Engines(Resources(self.engine, gpus_per_task=self.gpus_per_task)) as engines:
            features, engine = Features.of(matrix), engines.engine()
            self.model_ = fit_model(
                features, targets, recipe, engine, rows=rows, estimator=self._estimator()
            )
        self._coding = coding
        self.classes_: Any = coding.classes[0] if coding.is_flat else coding.classes
        if coding.schema.is_tags:  # `cross_val_predict` wants an array beside an array of scores
            self.classes_ = np.array(coding.classes)
        self.target_names_ = np.array(coding.schema.names, object)
        models = (model for member in self.model_.members for model in member.models)
        for text in {text for model in models for text in model.info.get("warnings", ())}:
            warnings.warn(text, ConvergenceWarning, stacklevel=2)
        return self

    def predict(self, X: Any) -> Any:
        """Answers in the form, column order and class names of the y given to `fit`."""
        blocks = [sparse.csr_array(self.model_.decide(scores)) for scores in self._scores(X)]
        return self._coding.decode(sparse.vstack(blocks, format="csr"))

    def predict_proba(self, X: Any) -> np.ndarray | list[np.ndarray]:
        """(rows, labels) for tags; otherwise (rows, classes), in a list if y had columns."""
        scores = np.concatenate(list(map(dense, self._scores(X))))
        schema = self._coding.schema
        if schema.is_tags:  # never certain, so that a logarithm is finite
            return np.clip(scores, np.finfo("f4").tiny, 1 - np.finfo("f4").epsneg, out=scores)
        return scores if self._coding.is_flat else np.split(scores, schema.offsets[1:-1], axis=1)

    def predict_top_k(self, X: Any, k: int = 5) -> tuple[np.ndarray, np.ndarray]:
        """(rows, k) each row's likeliest tags, as columns of y, and their probabilities.

        It never holds every label's score. A row with fewer than k scores is padded with -1.
        """
        check_is_fitted(self, "model_")
        if k < 1 or not self._coding.schema.is_tags:
            raise UserError("predict_top_k is for tags, and k must be at least 1.")
        shape, start = (np.shape(X)[0], min(k, self._coding.schema.n_outputs)), 0
        labels, values = np.full(shape, UNSCORED), np.full(shape, UNSCORED, np.float32)
        for scores in self._scores(X):
            best, outputs = best_cells(scores, k)
            cells = (slice(start, start := start + len(best)), slice(best.shape[1]))
            labels[cells], values[cells] = outputs, best
        return labels, values

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Exact match: the share of rows whose known targets are all right."""
        predicted = self.predict(X)
        matches = self._coding.matches(y, predicted)
        known = ~np.isnan(matches)
        weights = None if sample_weight is None else np.asarray(sample_weight)[known]
        return float(np.average(matches[known], weights=weights))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.classifier_tags.multi_label = True
        return tags

    def _scores(self, X: Any) -> Iterator[Matrix]:
        check_is_fitted(self, "model_")
        matrix = self._matrix(X, reset=False)
        for start in range(0, matrix.shape[0], SCORING_ROWS):
            yield self.model_.scores(matrix[start : start + SCORING_ROWS])

    def _matrix(self, X: Any, reset: bool) -> Matrix:
        matrix = validate_data(
            self, X, reset=reset, accept_sparse="csr", dtype=(np.float64, np.float32)
        )
        if not sparse.issparse(matrix):
            return matrix
        matrix = sparse.csr_array(matrix, copy=True)
        matrix.sum_duplicates()
        if max(matrix.nnz, matrix.shape[1]) < 2**31:  # trees and SVMs refuse 64-bit indices
            matrix.indices, matrix.indptr = sparse.safely_cast_index_arrays(matrix, np.int32)
        return matrix

    def _estimator(self) -> Any:
        return None

    def _settings(self, coding: Coding) -> dict[str, Any]:
        """Recipe keys with their values, beyond those of `_keys`."""
        return {}

    def _recipe(self, coding: Coding) -> Recipe:
        seed = self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31)
        # Only what the user changed, since a recipe refuses a setting that has no effect.
        defaults = type(self)().get_params()
        changed = {
            key: getattr(self, name)
            for name, key in self._keys.items()
            if getattr(self, name) != defaults[name]
        }
        values = {"method": self._method, "optimize": self.optimize, "seed": seed}
        values |= changed | self._settings(coding)
        plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in values.items()}
        names = {key: name for name, key in self._keys.items()} | {"seed": "random_state"}
        with options_named(names):
            return load_recipe(Recipe(), plain)
