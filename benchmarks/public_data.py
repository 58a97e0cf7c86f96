"""The public data sets, in the folder that LABELFLEET_DATA names."""

import os
import sys
from pathlib import Path

from orchestrator.config.recipe import Recipe
from orchestrator.data.options import DataOptions
from orchestrator.engines.resources import Resources
from orchestrator.features.cache import cache_folder
from orchestrator.pipeline.problem import Problem, read_problem
from orchestrator.training import workbench
from workers.features import Features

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
    problem = read_problem(data_file(name, "train"), recipe, DataOptions(), cache_folder())
    with workbench(problem, recipe, Resources(engine="local")) as bench:
        return problem, bench.features
