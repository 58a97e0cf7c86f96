"""`evaluate`: a run's metrics on labelled rows."""

from typing import Any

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


def evaluate(
    run: StoredRun, data: Any, options: PredictOptions, columns: DataOptions, resources: Resources
) -> Evaluation:
    check_top_k(options.top_k, run.fitted.schema)
    dataset = read_dataset(data, columns, run.layout, on_disk=True)
    assert dataset.targets is not None
    targets = in_scope(dataset.targets, run.fitted.schema, run.recipe)
    with Workspace(resources) as workspace:
        dataset, rows = usable_rows(dataset, workspace, options.skip_bad_images)
        featurizer, engine = run.featurizer(workspace.cache), workspace.engine()
        features = featurizer.featurize([dataset], run.recipe.channel_block, engine)
        scores = Scores(run.fitted, features, engine)
        return assess(run.fitted, scores, targets.take(rows), options.top_k)
