"""A labelled file as `evaluate`, `compare` and `review` need it for one run."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from labelfleet.orchestrator.data.dataset import Dataset
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.selection import read_test_rows
from labelfleet.orchestrator.features.images.scan import usable_rows
from labelfleet.orchestrator.features.tables.checks import check_columns
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.orchestrator.pipeline.assessment import in_scope
from labelfleet.orchestrator.pipeline.fitted import Fitted
from labelfleet.orchestrator.pipeline.inference import Scores
from labelfleet.orchestrator.pipeline.problem import row_groups
from labelfleet.orchestrator.runs.run import StoredRun
from labelfleet.orchestrator.workflows.overlap import digests_of, find_trained
from labelfleet.workers.targets import Targets


@dataclass(frozen=True)
class LabelledRows:
    """The rows that can be used. The arrays are (rows,)."""

    run: StoredRun
    data: Dataset
    truth: Targets  # in the run's terms
    numbers: np.ndarray  # each row's place among those that were read
    groups: np.ndarray  # copies and the rows of one --group share a number
    trained: np.ndarray  # True where the run is known to have trained on the row

    @classmethod
    def read(
        cls, run: StoredRun, source: Any, columns: DataOptions, workspace: Workspace, skip: bool
    ) -> "LabelledRows":
        """`skip` goes on without the images that cannot be read."""
        data = read_test_rows(source, columns, run.layout)
        assert data.targets is not None
        check_columns(run.encoder, data)
        truth = in_scope(data.targets, run.fitted.schema, run.recipe)
        data, numbers = usable_rows(data, workspace, skip)
        digests = digests_of(run, data, workspace)
        groups = row_groups([data], None if data.digests else digests)
        trained = find_trained(run, data, digests)
        return cls(run, data, truth.take(numbers), numbers, groups, trained)

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, kept: np.ndarray) -> "LabelledRows":
        if kept.all():
            return self
        rows = np.flatnonzero(kept)
        arrays = {name: getattr(self, name)[rows] for name in ("numbers", "groups", "trained")}
        return replace(self, data=self.data.take(rows), truth=self.truth.take(rows), **arrays)

    def scores(self, fitted: Fitted, workspace: Workspace) -> Scores:
        """From the run's model, or from another that reads the same features."""
        featurizer, engine = self.run.featurizer(workspace.cache), workspace.engine()
        features = featurizer.featurize([self.data], self.run.recipe.channel_block, engine)
        return Scores(fitted, features, engine)
