"""The public data sets, in the folder that LABELFLEET_DATA names."""

import os
import sys
from pathlib import Path

from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.orchestrator.pipeline.problem import Problem, read_problem
from labelfleet.orchestrator.workflows.training import prepare
from labelfleet.workers.features import Features

FILES = {
    "corel5k": "corel5k/{}260.csv",
    "fashion": "fashion/{}.csv",
    "bibtex": "bibtex/bibtex-{}.arff",
    "delicious": "delicious_xmc/{}.txt",
    "enron": "enron/enron-{}.arff",
}


def data_file(name: str, part: str) -> str:
    if "LABELFLEET_DATA" not in os.environ:
        sys.exit("Set LABELFLEET_DATA to the folder of the data sets; see docs/benchmarks.md.")
    return str(Path(os.environ["LABELFLEET_DATA"]) / FILES[name].format(part))


def training_features(name: str, recipe: Recipe) -> tuple[Problem, Features]:
    with Workspace(Resources(engine="local")) as workspace:
        problem = read_problem([data_file(name, "train")], recipe, DataOptions(), workspace)
        featurizer, engine = prepare(problem, recipe, workspace)
        return problem, featurizer.featurize(problem.files, recipe.channel_block, engine)
