"""Folders that a release wrote must open in every later one. Never regenerate them."""

import csv
import json
import logging
import tarfile
from pathlib import Path

import numpy as np
import pytest

from labelfleet import ImageFeaturizer, load, train
from labelfleet.orchestrator.config.recipe import ImageFeatures
from labelfleet.orchestrator.features.images.weights import load_pretrained

STORED = Path(__file__).parent / "format_1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture
def unpacked(tmp_path):
    """An image run, a fine-tuned backbone and an unfinished run, with what they gave."""
    for file in STORED.glob("*.tar.xz"):
        with tarfile.open(file) as archive:
            archive.extractall(tmp_path, filter="data")
    return json.loads((tmp_path / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_a_table_run_of_format_1_predicts_as_it_did(name):
    run, rows = load(STORED / name), STORED / "new.csv"
    scores = run.predict_proba(rows)
    assert np.hstack(scores).ravel() == pytest.approx(EXPECTED[name]["scores"], abs=1e-3)
    assert run.predict(rows).labels == EXPECTED[name]["labels"]


def test_an_image_run_of_format_1_predicts_as_it_did(unpacked, tmp_path):
    run = load(tmp_path / "images")
    assert run.predict_proba(tmp_path / "new").ravel() == pytest.approx(
        unpacked["scores"], abs=5e-3
    )
    assert run.predict(tmp_path / "new").labels == unpacked["labels"]


def test_a_backbone_of_format_1_gives_its_features_and_knows_its_images(unpacked, tmp_path):
    backbone = str(tmp_path / "backbone")
    [vector] = ImageFeaturizer(backbone, precision="float32").transform([tmp_path / "new/0.png"])
    assert vector == pytest.approx(unpacked["vector"], abs=5e-3)
    assert len(load_pretrained(backbone, ImageFeatures()).seen_digests) == unpacked["seen"]


def test_an_unfinished_kernel_run_of_format_1_is_fitted_again_and_says_so(
    unpacked, tmp_path, monkeypatch, caplog
):
    """Its landmarks are the table's rows, so none of its files may be kept."""
    caplog.set_level(logging.INFO, "labelfleet")
    monkeypatch.setattr(logging.getLogger("labelfleet"), "propagate", True)
    table, earlier = tmp_path / "table.csv", set(tmp_path.glob("unfinished/*/*"))
    resumed, fresh = (
        train(table, tmp_path / name, overrides={"method": "clusters"}, engine="local")
        for name in ("unfinished", "fresh")
    )
    assert caplog.text.count("earlier release, and are fitted again") == 1
    assert earlier and not any(file.exists() for file in earlier)
    np.testing.assert_array_equal(resumed.predict_proba(table), fresh.predict_proba(table))


@pytest.mark.parametrize(
    "name", ["image_chains", "mixed_table", "paper_head", "sparse_linear", "vgg_int8"]
)
def test_a_run_of_format_1_on_public_data_predicts_as_it_did(name, real_data):
    folder = real_data / "stored_runs" / name
    inputs = [real_data / line for line in (folder / "inputs").read_text().split()]
    with (folder / "expected.csv").open() as file:
        expected = list(csv.DictReader(file))
    run = load(folder / "run")
    scores = run.predict_proba(inputs)
    # Another processor takes another number format for the backbone.
    tolerance = 0.05 if run.backbones else 1e-3
    for row, old in enumerate(expected):
        if isinstance(scores, list):
            found = [own[row].max() for own in scores]
            wanted = [old[f"{target}_probability"] for target in run.labels]
        else:
            found = [scores[row, run.labels.index(tag)] for tag in old["labels"].split(";") if tag]
            wanted = old["scores"].split(";")[: len(found)]
        assert found == pytest.approx(list(map(float, wanted)), abs=tolerance)
