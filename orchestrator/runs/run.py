"""A finished run, and what it says about new rows."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from orchestrator import storage
from orchestrator.config.recipe import Recipe
from orchestrator.data.dataset import Dataset
from orchestrator.data.reading import from_memory, read_dataset, read_inputs
from orchestrator.data.table_encoder import TableEncoder
from orchestrator.engines import open_engine
from orchestrator.engines.base import Engine
from orchestrator.features.cache import cache_folder
from orchestrator.features.image_check import usable_images
from orchestrator.pipeline.assessment import assess, in_scope
from orchestrator.pipeline.fitted import Fitted
from orchestrator.pipeline.inference import stream_scores, to_predictions
from orchestrator.predictions import Predictions
from orchestrator.runs.model_files import ModelFiles
from orchestrator.scoring.decisions import check_top_k
from orchestrator.scoring.metrics import Evaluation
from orchestrator.settings import split_options
from workers.features import Features

if TYPE_CHECKING:
    from orchestrator.features.weights import Pretrained

log = logging.getLogger(__name__)

# Features are computed for so many rows at a time, so that memory does not grow with the input.
ROWS_AT_A_TIME = 32768


@dataclass(frozen=True)
class Run:
    folder: str
    recipe: Recipe
    fitted: Fitted
    encoder: TableEncoder | None
    layout: dict[str, Any]
    backbones: list[dict[str, Any]]
    label_names: dict[str, str]
    summary: dict[str, Any]  # as in metrics.json

    @property
    def labels(self) -> tuple[str, ...]:
        """The tags or targets, in the order of `predict_proba`."""
        return self.fitted.schema.names

    @property
    def metrics(self) -> dict[str, float]:
        """On validation rows that chose nothing."""
        return dict(self.summary["metrics"])

    def predict(self, inputs: Any, top_k: int | None = None, **options: Any) -> Predictions:
        """For image paths, folders, a data file or a table in memory. Options as for `train`."""
        blocks = list(self.predict_blocks(inputs, top_k, **options))
        return Predictions(
            [one for block in blocks for one in block.ids],
            [one for block in blocks for one in block.labels],
            [one for block in blocks for one in block.scores],
            blocks[0].targets,
        )

    def predict_blocks(
        self, inputs: Any, top_k: int | None = None, skip_bad_images: bool = False, **options: Any
    ) -> Iterator[Predictions]:
        """The same, a block of rows at a time. A skipped image keeps its row, with no labels."""
        check_top_k(top_k, self.fitted.schema)
        columns, resources = split_options(options)
        data = self._read(inputs, columns)
        cache = cache_folder(resources.cache)
        rows, digests = usable_images(data, cache, skip_bad_images)
        used = done = 0
        with open_engine(resources) as engine:
            for scores in self._scores(data.take(rows), digests, engine, cache):
                own = rows[used : used + len(scores)]
                used += len(scores)
                stop = len(data) if used == len(rows) else own[-1] + 1
                yield to_predictions(self.fitted, scores, data.ids[done:stop], own - done, top_k)
                done = stop

    def predict_proba(self, inputs: Any, **options: Any) -> np.ndarray | list[np.ndarray]:
        """(rows, labels) for tags; for multi-dimensional targets a list of (rows, classes)."""
        columns, resources = split_options(options)
        data, cache = self._read(inputs, columns), cache_folder(resources.cache)
        _, digests = usable_images(data, cache, False)
        with open_engine(resources) as engine:
            scores = np.concatenate(list(self._scores(data, digests, engine, cache)))
        schema = self.fitted.schema
        return scores if schema.is_tags else np.split(scores, schema.offsets[1:-1], axis=1)

    def evaluate(
        self,
        data: storage.Location,
        top_k: int | None = None,
        skip_bad_images: bool = False,
        **options: Any,
    ) -> Evaluation:
        check_top_k(top_k, self.fitted.schema)
        columns, resources = split_options(options)
        dataset, cache = read_dataset(data, columns, self.layout), cache_folder(resources.cache)
        assert dataset.targets is not None
        targets = in_scope(dataset.targets, self.fitted.schema, self.recipe)
        rows, digests = usable_images(dataset, cache, skip_bad_images)
        dataset = dataset.take(rows)
        with open_engine(resources) as engine:
            return assess(
                self.fitted,
                lambda: self._scores(dataset, digests, engine, cache),
                targets.take(rows),
                top_k,
            )

    def _read(self, inputs: Any, columns: Any) -> Dataset:
        if isinstance(inputs, str | os.PathLike):
            inputs = [inputs]
        if getattr(inputs, "ndim", 0) == 1 or isinstance(inputs, Iterator):  # a Series, or a glob
            inputs = list(inputs)
        if isinstance(inputs, Sequence) and all(isinstance(i, str | os.PathLike) for i in inputs):
            return read_inputs(inputs, self.layout, columns)
        return from_memory(inputs, self.layout)

    @cached_property
    def _pretrained(self) -> list["Pretrained"]:
        from orchestrator.runs.backbones import recall_backbone

        return [recall_backbone(stored, ModelFiles(self.folder)) for stored in self.backbones]

    def _scores(
        self, data: Dataset, digests: list[str], engine: Engine, cache: str
    ) -> Iterator[np.ndarray]:
        if self.encoder is not None:
            assert data.table is not None
            features = Features.of(self.encoder.transform(data.table))
            yield from stream_scores(self.fitted, features, engine)
            return
        from orchestrator.features.featurizer import Featurizer, Images, stored_block

        assert data.images is not None
        in_int8 = {one["digest"] for one in self.backbones if one.get("precision") == "int8"}
        featurizer = Featurizer(self._pretrained, self.recipe.features.precision, cache, in_int8)
        for start in range(0, len(data), ROWS_AT_A_TIME):
            part = slice(start, start + ROWS_AT_A_TIME)
            images = Images(data.images[part], digests[part])
            [features] = featurizer.featurize(images, [stored_block(self.recipe)], engine)
            yield from stream_scores(self.fitted, features, engine)
