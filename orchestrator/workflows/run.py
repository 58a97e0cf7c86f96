"""A run as Python users hold it. Each flag of a command is a keyword of its method."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import numpy as np

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.config.options import with_keywords
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.predictions import Predictions
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.runs.manifest import load_run
from labelfleet.orchestrator.runs.run import StoredRun
from labelfleet.orchestrator.scoring.metrics import Evaluation
from labelfleet.orchestrator.workflows import evaluation, prediction
from labelfleet.orchestrator.workflows.options import PredictOptions


class Run(StoredRun):
    @classmethod
    def of(cls, stored: StoredRun) -> "Run":
        return cls(**{field.name: getattr(stored, field.name) for field in fields(stored)})

    @with_keywords
    def predict(
        self, inputs: Any, options: PredictOptions, *, columns: DataOptions, resources: Resources
    ) -> Predictions:
        """For image paths, folders, a data file or a table in memory."""
        blocks = prediction.predict_blocks(self, inputs, options, columns, resources)
        return Predictions.join(list(blocks))

    @with_keywords
    def predict_blocks(
        self, inputs: Any, options: PredictOptions, *, columns: DataOptions, resources: Resources
    ) -> Iterator[Predictions]:
        """The same, a block of rows at a time."""
        return prediction.predict_blocks(self, inputs, options, columns, resources)

    @with_keywords
    def predict_proba(
        self, inputs: Any, *, columns: DataOptions, resources: Resources
    ) -> np.ndarray | list[np.ndarray]:
        """(rows, labels) for tags; for multi-dimensional targets a list of (rows, classes)."""
        return prediction.predict_proba(self, inputs, columns, resources)

    @with_keywords
    def evaluate(
        self, data: Any, options: PredictOptions, *, columns: DataOptions, resources: Resources
    ) -> Evaluation:
        """The metrics on a labelled file or table."""
        return evaluation.evaluate(self, data, options, columns, resources)


def load(folder: storage.Location) -> Run:
    """Open a run folder. Nothing in it is run as code."""
    return Run.of(load_run(folder))
