"""A run as Python users hold it. Each flag of a command is a keyword of its method."""

import threading
from collections.abc import Iterator
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import numpy as np

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.config.options import with_keywords
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.predictions import Predictions
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.runs.manifest import load_run
from labelfleet.orchestrator.runs.run import StoredRun
from labelfleet.orchestrator.scoring.cells import dense
from labelfleet.orchestrator.workflows import evaluation, in_memory, prediction
from labelfleet.orchestrator.workflows.decision_rule import decision_rule
from labelfleet.orchestrator.workflows.options import PredictOptions, ReportOptions
from labelfleet.orchestrator.workflows.predictor import Predictor

if TYPE_CHECKING:
    from labelfleet.orchestrator.workflows.reviewing import Review

_loading = threading.Lock()


class Run(StoredRun):
    @classmethod
    def of(cls, stored: StoredRun) -> "Run":
        return cls(**{field.name: getattr(stored, field.name) for field in fields(stored)})

    @with_keywords
    def predict(
        self, inputs: Any, options: PredictOptions, *, columns: DataOptions, resources: Resources
    ) -> Predictions:
        """For images (paths, bytes, PIL images, arrays), folders, a data file or rows."""
        return Predictions.join(list(self._blocks(inputs, options, columns, resources)))

    @with_keywords
    def predict_blocks(
        self, inputs: Any, options: PredictOptions, *, columns: DataOptions, resources: Resources
    ) -> Iterator[Predictions]:
        """The same, a block of rows at a time."""
        return self._blocks(inputs, options, columns, resources)

    @with_keywords
    def predict_proba(
        self, inputs: Any, *, columns: DataOptions, resources: Resources
    ) -> np.ndarray | list[np.ndarray]:
        """(rows, labels) for tags; for multi-dimensional targets a list of (rows, classes)."""
        inputs, schema = in_memory.as_sequence(self, inputs), self.fitted.schema
        if not in_memory.suits(self, inputs, resources):
            return prediction.predict_proba(self, inputs, columns, resources)
        blocks = in_memory.scored(self._predictor(resources), inputs, columns, skip=False)
        scores = np.concatenate([dense(block) for _, block, _ in blocks])
        return scores if schema.is_tags else np.split(scores, schema.offsets[1:-1], axis=1)

    @with_keywords
    def evaluate(
        self,
        data: Any,
        options: PredictOptions,
        *,
        output: ReportOptions,
        columns: DataOptions,
        resources: Resources,
    ) -> evaluation.RunEvaluation:
        """The metrics, with intervals, on a labelled file or table."""
        return evaluation.evaluate(self, data, options, columns, resources, output)

    def review(self, data: Any, out: storage.Location | None = None, **options: Any) -> "Review":
        """The labels of a file or table that are likeliest to be wrong or missing."""
        from labelfleet.orchestrator.workflows.reviewing import review

        return with_keywords(review)(self, data, out, **options)

    def _blocks(
        self, inputs: Any, options: PredictOptions, columns: DataOptions, resources: Resources
    ) -> Iterator[Predictions]:
        inputs = in_memory.as_sequence(self, inputs)
        if not in_memory.suits(self, inputs, resources):
            yield from prediction.predict_blocks(self, inputs, options, columns, resources)
            return
        rule, predictor = decision_rule(self, options), self._predictor(resources)
        blocks = in_memory.scored(predictor, inputs, columns, options.skip_bad_images)
        for ids, scores, places in blocks:
            yield predictor.predictions(scores, rule, options.top_k, ids, places)

    def _predictor(self, resources: Resources) -> Predictor:
        with _loading:
            loaded, gpus = vars(self).setdefault("_predictors", {}), resources.gpus_per_task
            if gpus not in loaded:
                loaded[gpus] = Predictor(self, gpus)
            return loaded[gpus]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_predictors": {}}  # a loaded network cannot be pickled


def load(folder: storage.Location) -> Run:
    """Open a run folder. Nothing in it is run as code."""
    return Run.of(load_run(folder))
