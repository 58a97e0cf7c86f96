import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas
import pytest
import timm
from PIL import Image
from safetensors.torch import save_file

from labelfleet import UserError
from labelfleet.orchestrator.workflows.export import heads
from labelfleet.orchestrator.workflows.export.exporting import export
from labelfleet.orchestrator.workflows.export.graph import Graph
from labelfleet.orchestrator.workflows.export.images import resized
from labelfleet.orchestrator.workflows.options import PredictOptions
from labelfleet.workers.heads.names import NameScorer
from labelfleet.workers.vision.preprocessing import Preprocessing
from tests.deploying.helpers import example
from tests.pipeline.made_up import rows_of, tagged, write_rows

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def exported(run, folder, **options):
    import onnxruntime

    export(run, folder / "model.onnx", PredictOptions(**options), overwrite=False)
    return onnxruntime.InferenceSession(folder / "model.onnx")


def assert_agrees(session, inputs, run, given, atol, **options):
    scores, decisions = session.run(None, {session.get_inputs()[0].name: inputs})
    expected = run.predict_proba(given)
    expected = np.hstack(expected) if isinstance(expected, list) else expected
    np.testing.assert_allclose(scores, expected, atol=atol)
    labels = np.array(json.loads(session.get_modelmeta().custom_metadata_map["labels"]))
    pairs = zip(decisions, run.predict(given, **options).labels, strict=True)
    assert np.mean([set(labels[row]) == set(own) - {None} for row, own in pairs]) >= 0.9


def awkward_table(classes=False):
    """With Unix times, a long tail, a flag and blanks."""
    x, y = tagged(150, width=6)
    frame = pandas.DataFrame(x.astype(float), columns=list("abcdef"))
    frame["a"], frame["b"] = 1.7e9 + 20 * frame["a"], np.exp(3 * frame["b"])
    frame["c"], frame.loc[::7, "d"] = (frame["c"] > 0) * 1.0, np.nan
    if classes:
        return frame.assign(y1=[f"p{n}" for n in y[:, :2].sum(1)], y2=np.where(y[:, 2], "q", "r"))
    return frame.assign(labels=[";".join(f"t{j}" for j in np.flatnonzero(row)) for row in y])


OVERLAPPING = {"clusters.strategy": "redundant", "clusters.count": 4, "clusters.copies": 3}
LINEAR = {"head.kind": "linear"}
ROUTED = {"clusters.routing": True, "clusters.count": 4, "clusters.beam": 2}
DENSE = {"head.kind": "dense", "head.epochs": 3, "head.hidden": 16}
FOREST = {"base.kind": "extra_trees", "base.params.n_estimators": 7}
POWERSET = FOREST | {"method": "powerset"}


@pytest.mark.parametrize(
    ("overrides", "classes", "options"),
    [
        ({"optimize": "label_f1"}, False, {}),
        ({}, True, {"threshold": 0.6}),
        (DENSE, True, {}),
        (LINEAR, True, {}),
        (DENSE | OVERLAPPING | {"merge": "majority"}, False, {"top_k": 2}),
        (DENSE | OVERLAPPING | {"merge": "indicator"}, False, {"threshold": 0.3}),
        (DENSE | OVERLAPPING | {"merge": "average"}, False, {}),
        ({"method": "boosting"}, False, {}),
        ({"method": "boosting"}, True, {}),
        (FOREST | {"method": "binary_relevance"}, False, {}),
        (FOREST | {"method": "binary_relevance", "base.scale": True}, True, {}),
        (POWERSET | {"optimize": "exact_match"}, False, {}),
        (POWERSET | {"base.params.min_samples_leaf": 3}, False, {}),
        (POWERSET, True, {}),
    ],
)
def test_a_table_of_numbers(train, tmp_path, overrides, classes, options):
    frame = awkward_table(classes)
    run = train(frame, overrides, **({"targets": ["y1", "y2"]} if classes else {}))
    session, columns = exported(run, tmp_path, **options), frame[list("abcdef")]
    assert json.loads(session.get_modelmeta().custom_metadata_map["features"]) == list("abcdef")
    # Shuffled, so that the rows are new to the model.
    columns = columns.apply(np.random.default_rng(0).permutation)
    assert_agrees(session, columns.to_numpy(), run, columns, 1e-3, **options)


@pytest.mark.parametrize(
    "overrides", [{}, {"head.linear": True}, DENSE, LINEAR, LINEAR | ROUTED, POWERSET]
)
def test_a_sparse_table(train, tmp_path, overrides):
    x, y = tagged(150, width=60)
    x = np.where(x > 1.3, x, 0)
    lines = (
        f"{','.join(map(str, np.flatnonzero(tags))) or 0} "
        + " ".join(f"{j}:{row[j]}" for j in np.flatnonzero(row))
        for row, tags in zip(x, y, strict=True)
    )
    (tmp_path / "rows.txt").write_text("\n".join(["150 60 8", *lines]))
    run = train(tmp_path / "rows.txt", overrides)
    assert_agrees(exported(run, tmp_path), x, run, x, 1e-3)


@pytest.mark.parametrize("fit", ["shrink", "scale", "pad", "stretch"])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_resizing_agrees_with_pillow(fit, interpolation):
    import onnxruntime

    steps, graph = Preprocessing(112, fit, 14, interpolation, (), ()), Graph()
    pixels = resized(graph.input("image", np.uint8, ("n", "h", "w", 3)), steps)
    model = graph.model({"pixels": pixels}, ("n", 3, "y", "x"))
    session, random = onnxruntime.InferenceSession(model.SerializeToString()), np.random
    for shape in [(112, 112), (201, 333), (9, 17), (400, 70), (1, 1), (112, 300)]:
        # Mid-greys, since Pillow clips after whichever of its two passes it takes first.
        picture = random.default_rng(0).integers(48, 208, (*shape, 3), np.uint8)
        [[found]] = session.run(None, {"image": picture[None]})
        expected = steps.resized(Image.fromarray(picture))
        np.testing.assert_allclose(found.transpose(1, 2, 0), expected, atol=2)


def test_an_int8_backbone_and_the_manuals_example(image_run, files, tmp_path):
    session = exported(image_run, tmp_path)
    batch = np.stack([Image.open(path).resize((32, 32)) for path in files])
    assert_agrees(session, batch, image_run, batch, 5e-3)
    Image.fromarray(batch[0]).save(tmp_path / "photo.jpg", "PNG")
    alone = "\nimport sys\nassert not {'torch', 'labelfleet', 'onnx'} & set(sys.modules)"
    command = [sys.executable, "-c", example("onnxruntime") + alone]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert printed.strip() == str(sorted(image_run.predict(batch[0]).labels[0]))


def test_the_papers_padded_maps_and_convolutional_head(train, pictures, tiny, files, tmp_path):
    smaller = {"features.size": 64, "features.precision": "float32", "clusters.count": 2}
    few = write_rows(tmp_path / "few.csv", rows_of(pictures)[:20])
    run = train(few, tiny | smaller | {"head.epochs": 2}, recipe="paper")
    batch = np.stack([Image.open(path).resize((55, 40)) for path in files[:4]])
    assert_agrees(exported(run, tmp_path), batch, run, batch, 1e-3)


def test_a_traced_backbone_in_int8(train, pictures, files, tmp_path):
    save_file(timm.create_model("test_resnet").state_dict(), weights := tmp_path / "w.safetensors")
    own = {"backbone": "test_resnet", "weights": str(weights), "size": 80, "precision": "int8"}
    run = train(pictures, {"features": own})
    batch = np.stack([Image.open(path).resize((48, 80)) for path in files])
    assert_agrees(exported(run, tmp_path), batch, run, batch, 0.03)


def test_the_labels_names_join_the_scores(image_run, files, tmp_path):
    random = np.random.default_rng(0)
    arrays = (random.normal(size=shape).astype(np.float32) for shape in [(64, 3), 3, 3])
    names = NameScorer(64, np.array([0, 2, 5]), *arrays)
    run = replace(image_run, fitted=replace(image_run.fitted, names=names))
    batch = np.stack([Image.open(path).resize((32, 32)) for path in files])
    assert_agrees(exported(run, tmp_path), batch, run, batch, 5e-3)


def test_what_cannot_be_exported_is_refused_and_no_file_is_lost(
    train, table_run, table_file, tmp_path, monkeypatch
):
    with pytest.raises(UserError, match="chains"):
        exported(train(table_file, {"method": "ecc", "chains.count": 1}), tmp_path)
    with pytest.raises(UserError, match=r"categories.* 'city'"):
        exported(train(awkward_table().assign(city=["Oslo", "Rome"] * 75), {}), tmp_path)
    exported(table_run, tmp_path)
    exported(table_run, tmp_path, top_k=1)
    before = (tmp_path / "model.onnx").read_bytes()
    monkeypatch.setattr(heads, "sigmoid", lambda logits: logits)
    with pytest.raises(UserError, match="differently"):
        exported(table_run, tmp_path)
    assert (tmp_path / "model.onnx").read_bytes() == before
    (tmp_path / "model.onnx").write_text("another model")
    with pytest.raises(UserError, match="--overwrite"):
        exported(table_run, tmp_path)
