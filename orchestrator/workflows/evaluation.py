"""`evaluate`: a run's metrics on labelled rows."""

import logging
from typing import Any

import numpy as np

from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.reading import read_dataset
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.features.images.scan import usable_rows
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.orchestrator.pipeline.assessment import assess, in_scope
from labelfleet.orchestrator.pipeline.inference import Scores
from labelfleet.orchestrator.runs.run import StoredRun
from labelfleet.orchestrator.scoring.decisions import check_top_k
from labelfleet.orchestrator.scoring.metrics import Evaluation
from labelfleet.orchestrator.workflows.options import PredictOptions
from labelfleet.orchestrator.workflows.overlap import digests_of, find_trained

log = logging.getLogger(__name__)


def evaluate(
    run: StoredRun, data: Any, options: PredictOptions, columns: DataOptions, resources: Resources
) -> Evaluation:
    check_top_k(options.top_k, run.fitted.schema)
    dataset = read_dataset(data, columns, run.layout, on_disk=True)
    assert dataset.targets is not None
    targets = in_scope(dataset.targets, run.fitted.schema, run.recipe)
    with Workspace(resources) as workspace:
        dataset, rows = usable_rows(dataset, workspace, options.skip_bad_images)
        trained = find_trained(run, digests_of(run, dataset, workspace))
        if trained is not None and trained.all():
            log.warning("The run trained on all %d rows, so these figures flatter it.", len(rows))
        elif trained is not None and trained.any():
            log.info("The run trained on %d of these rows, which are left out.", trained.sum())
            dataset, rows = dataset.take(np.flatnonzero(~trained)), rows[~trained]
        featurizer, engine = run.featurizer(workspace.cache), workspace.engine()
        features = featurizer.featurize([dataset], run.recipe.channel_block, engine)
        scores = Scores(run.fitted, features, engine)
        return assess(run.fitted, scores, targets.take(rows), options.top_k)
