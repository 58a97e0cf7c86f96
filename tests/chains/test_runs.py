"""Each method and kind of base model, from a file to a run folder and back."""

import numpy as np
import pandas as pd
import pytest

from labelfleet import load, train
from labelfleet.orchestrator.config.loading import load_recipe
from labelfleet.orchestrator.methods.candidates import candidates
from labelfleet.workers.features import Features
from tests.chains.data import as_targets, linked_classes, linked_tags


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    features, codes = linked_classes(rows=200)
    frame = pd.DataFrame(features).add_prefix("x")
    frame["shop"] = np.where(features[:, 0] > 0, "north", "south")
    frame["colour"] = np.array(["red", "green", "blue"])[codes[:, 0]]
    frame["fit"] = np.array(["slim", "wide"])[codes[:, 1]]
    frame.loc[:5, "x1"], frame.loc[4:9, "fit"] = np.nan, None
    path = tmp_path_factory.mktemp("table") / "clothes.csv"
    frame.to_csv(path, index=False)
    return path


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("ecc", {}),
        ("ecc", {"chains.count": 2, "base.kind": "svm", "chains.beam": 2}),
        ("default", {"method": "chain", "chains.order": "fit,colour", "base.kind": "lightgbm"}),
        ("default", {"method": "chain", "base.kind": "dense", "base.params.epochs": 4}),
        ("default", {"method": "binary_relevance"}),
        ("default", {"method": "super_classes"}),
        ("default", {"method": "powerset", "base.kind": "extra_trees"}),
    ],
)
def test_a_loaded_run_predicts_what_the_trained_one_did(table, tmp_path, recipe, overrides):
    options = {"recipe": recipe, "overrides": overrides, "targets": "colour,fit", "engine": "local"}
    trained, loaded = train(table, tmp_path / "run", **options), load(tmp_path / "run")
    before, after = (run.predict_proba(table, engine="local") for run in (trained, loaded))
    np.testing.assert_array_equal(np.hstack(after), np.hstack(before))
    assert loaded.metrics["hamming_score"] > loaded.summary["baseline"]["hamming_score"]


def tried(features, codes, **overrides):
    recipe = load_recipe("default", overrides)
    found = candidates(recipe, Features.of(features), as_targets(codes))
    return {candidate["method"] for candidate in found}


def test_the_default_tries_trees_only_where_they_are_affordable():
    assert tried(*linked_classes()) == {"clusters", "boosting", "binary_relevance"}
    assert tried(*linked_tags()) == {"clusters", "boosting", "powerset"}
    assert tried(*linked_tags(), optimize="exact_match") == {"powerset"}
    assert tried(*linked_tags(rows=3000, width=500, labels=150)) == {"clusters"}
