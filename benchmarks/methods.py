"""Accuracy of each method, or with --settings of each setting of the ensemble.

    LABELFLEET_DATA=DIR python benchmarks/methods.py [--settings] [SET ...]

Methods are scored on the test split, or on a third of the rows where a set has none. Settings are
compared by 5-fold cross-validation inside the training rows. Decisions are untuned, except for
the `default` recipe's.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from labelfleet.orchestrator.config.loading import load_recipe
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.orchestrator.pipeline.fitting import fit_model
from labelfleet.orchestrator.pipeline.problem import Problem, read_problem
from labelfleet.orchestrator.pipeline.splitting import RowConstraints
from labelfleet.orchestrator.scoring.counts import DECISION_METRICS, Counts
from labelfleet.orchestrator.workflows.training import prepare
from labelfleet.workers.features import Features
from labelfleet.workers.units import deal_folds

SETS = {
    "emotions": "emotions/emotions-{}.arff",
    "yeast": "yeast/yeast-{}.arff",
    "enron": "enron/enron-{}.arff",
    "thyroid": "mdc/thyroid-L7.arff",
    "belae": "mdc/belae.csv",
    "fashion": "fashion/{}.csv",
}
WORKSPACE = Workspace(Resources(engine="local"))
TREES = {"base.kind": "extra_trees"}
# name -> recipe, overrides
METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    "binary relevance": ("default", {"method": "binary_relevance"}),
    "powerset": ("default", {"method": "powerset"}),
    "super-classes": ("default", {"method": "super_classes"}),
    "one chain": ("default", {"method": "chain"}),
    "one chain, beam of 8": ("default", {"method": "chain", "chains.beam": 8}),
    "ten chains": ("default", {"method": "ecc"}),
    "`ecc` recipe": ("ecc", {}),
    "extra trees, binary relevance": ("default", {"method": "binary_relevance", **TREES}),
    "extra trees, powerset": ("default", {"method": "powerset", **TREES}),
    "extra trees, one chain": ("default", {"method": "chain", **TREES}),
    "`default` recipe": ("default", {}),
}
SETTINGS: dict[str, tuple[str, dict[str, Any]]] = {
    name: ("default", {"method": "ecc", "chains": chains})
    for name, chains in {
        "defaults": {},
        "`inputs: predictions`": {"inputs": "predictions"},
        "`inputs: out_of_fold`": {"inputs": "out_of_fold"},
        "`vote: average`": {"vote": "average"},
        "`beam: 4`": {"beam": 4},
        "`row_rate: 0.75`": {"row_rate": 0.75},
        "`col_rate: 0.75`": {"col_rate": 0.75},
    }.items()
}


def read(name: str) -> tuple[Problem, np.ndarray]:
    """All rows, and which of them are the test rows."""
    path = str(Path(os.environ["LABELFLEET_DATA"]) / SETS[name])
    columns = DataOptions(ignore="fold" if name == "belae" else None)
    test = path.format("test") if "{}" in path else None
    problem = read_problem([path.format("train"), test], load_recipe(), columns, WORKSPACE)
    return problem, deal_folds(
        problem.rows.groups, 3, 0
    ) == 0 if test is None else problem.rows.valid


def splits(problem: Problem, test: np.ndarray, inner: bool) -> Iterator[tuple[Any, Any]]:
    train = np.flatnonzero(~test)
    if not inner:
        yield train, np.flatnonzero(test)
        return
    folds = deal_folds(problem.rows.groups[train], 5, 0)
    yield from ((train[folds != fold], train[folds == fold]) for fold in range(5))


def measure(
    problem: Problem, features: Features, recipe: Any, parts: list[Any], engine: Engine
) -> str:
    counts = []
    for train, test in parts:
        known = Features.of(features.take(train), features.parts)
        fitted = fit_model(
            known,
            problem.targets.take(train),
            recipe,
            engine,
            rows=RowConstraints(problem.rows.groups[train], validate=recipe.method == "auto"),
        )
        decisions = fitted.decide(fitted.scores(features.take(test)))
        counts.append(Counts.of(decisions, problem.targets.take(test)))
    names = ("exact_match", "samples_f1" if problem.targets.schema.is_tags else "hamming_score")
    return " / ".join(f"{float(DECISION_METRICS[n](Counts.join(counts))):.3f}" for n in names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS))
    parser.add_argument("--settings", action="store_true")
    parser.add_argument("--only", help="a part of the names of the rows to measure", default="")
    options, columns = parser.parse_args(), []
    rows = SETTINGS if options.settings else METHODS
    rows = {name: row for name, row in rows.items() if options.only in name}
    recipes = [load_recipe(*row) for row in rows.values()]
    for name in options.sets:
        problem, test = read(name)
        parts = list(splits(problem, test, options.settings))
        featurizer, engine = prepare(problem, load_recipe(), WORKSPACE)
        features = featurizer.featurize(problem.files, 0, engine)
        columns.append([measure(problem, features, r, parts, engine) for r in recipes])
    print("Exact match / samples F1 for tags, or Hamming score for multi-class targets\n")
    for line in [
        ["", *options.sets],
        ["---"] * (len(columns) + 1),
        *zip(rows, *columns, strict=True),
    ]:
        print(f"| {' | '.join(line)} |")


if __name__ == "__main__":
    main()
