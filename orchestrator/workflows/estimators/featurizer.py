"""Backbone features as a step of a scikit-learn pipeline."""

import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.config.loading import load_recipe
from labelfleet.orchestrator.config.recipe import ImageFeatures
from labelfleet.orchestrator.data.dataset import Dataset
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.features.featurizer import Featurizer
from labelfleet.orchestrator.features.images.scan import usable_rows
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.workers.errors import UserError


class ImageFeaturizer(TransformerMixin, BaseEstimator):
    """Image paths to (rows, width) float32 vectors, through the cache that `train` uses.

    The parameters are a recipe's `features` keys, and the flags `--cache` and `--engine`.
    """

    def __init__(
        self,
        backbone: str | Sequence[str] = "vgg16.tv_in1k",
        *,
        size: int | None = None,
        precision: str = "auto",
        weights: storage.Location | None = None,
        cache: storage.Location | None = None,
        engine: str | None = None,
    ) -> None:
        self.backbone = backbone
        self.size = size
        self.precision = precision
        self.weights = weights
        self.cache = cache
        self.engine = engine

    def _settings(self) -> ImageFeatures:
        keys = {key: getattr(self, key) for key in ("backbone", "size", "precision")}
        keys["weights"] = self.weights and os.fspath(self.weights)
        return load_recipe("default", {"features": keys}).features

    def fit(self, X: Any, y: Any = None) -> Self:
        """The backbone is frozen, so this only checks the parameters."""
        self._settings()
        return self

    def transform(self, X: Any) -> np.ndarray:
        given = np.asarray(X, object)
        if not given.size or given.size != len(given.reshape(given.shape or 1)):
            raise UserError("ImageFeaturizer takes one column of image paths.")
        paths = [storage.absolute(path) for path in given.ravel()]
        cache = os.fspath(self.cache) if self.cache else None
        with Workspace(Resources(self.engine, cache=cache)) as workspace:
            data, _ = usable_rows(Dataset("X", paths, None, paths), workspace, skip=False)
            featurizer = Featurizer.load(None, self._settings(), workspace.cache)
            features = featurizer.featurize([data], 0, workspace.engine())
            return features.take(np.arange(len(paths))).astype(np.float32)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.input_tags.string = True
        return tags
