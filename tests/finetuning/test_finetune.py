"""`finetune` in this process, and what `train` makes of its folder."""

import csv
import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from labelfleet import finetune, load, train
from labelfleet.orchestrator.config.recipe import ImageFeatures
from labelfleet.orchestrator.features.images.backbone_folder import BackboneFolder
from labelfleet.orchestrator.features.images.scan import content_digest
from labelfleet.orchestrator.features.images.weights import load_pretrained
from labelfleet.workers.errors import UserError


def opened(folder, **settings):
    return load_pretrained(str(folder), ImageFeatures(**settings))


def seen_rows(label_file, backbone):
    with label_file.open() as file:
        paths = [label_file.parent / row["image"] for row in csv.DictReader(file)]
    return np.array([content_digest(path.read_bytes()) in backbone.seen_digests for path in paths])


def watch_checkpoints(monkeypatch, action):
    save = BackboneFolder.save_checkpoint

    def saving(self, name, state):
        save(self, name, state)
        action(state)

    monkeypatch.setattr(BackboneFolder, "save_checkpoint", saving)


def test_tuning_beats_the_head_alone(pictures, small, tmp_path):
    options = {"epochs": 20, "blocks": "all", "augment": "none", "precision": "float32"}
    head, *epochs = finetune(pictures, tmp_path / "net", **small, **options)["history"]
    assert epochs[-1]["validation_loss"] < 0.95 * head["validation_loss"]


def test_only_the_last_blocks_change(pictures, small, tmp_path):
    summary = finetune(pictures, tmp_path / "net", epochs=4, blocks=1, **small)
    before, after = load_file(small["weights"]), opened(tmp_path / "net").weights
    changed = {key for key in before if not np.array_equal(before[key], after[key])}
    assert summary["best_epoch"] and changed == {key for key in before if key.startswith("layer4.")}


def test_the_best_epoch_is_kept(pictures, small, tmp_path, monkeypatch):
    values, states = iter([0.1, 0.2, 0.9, 0.3, 0.4]), []
    monkeypatch.setattr(
        "labelfleet.orchestrator.pipeline.fitting.Tuning.measure", lambda self, scores: next(values)
    )
    watch_checkpoints(monkeypatch, states.append)
    assert finetune(pictures, tmp_path / "net", epochs=4, **small)["best_epoch"] == 2
    for key in ("layer4.0.conv1.weight", "layer4.0.bn1.running_var"):
        kept = opened(tmp_path / "net").weights[key]
        alike = [np.array_equal(kept, state.arrays[f"current/body.{key}"]) for state in states]
        assert alike == [False, False, True, False, False]


@pytest.mark.parametrize("epochs_done", [0, 2, 4])
def test_an_interrupted_run_resumes_to_the_same_weights(
    pictures, small, tuned, tmp_path, monkeypatch, epochs_done
):
    def interrupt(state):
        if len(state.info["history"]) == epochs_done + 1:
            raise KeyboardInterrupt

    out = tmp_path / "net"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        watch_checkpoints(patch, interrupt)
        finetune(pictures, out, epochs=4, **small)
    with pytest.raises(UserError, match="unfinished; the same command resumes"):
        opened(out)
    with pytest.raises(UserError, match="other data or settings"):
        finetune(pictures, out, epochs=5, **small)

    summary = finetune(pictures, out, epochs=4, **small)
    assert summary["started_after_epochs"] == [epochs_done]
    assert summary["worker_digests"] == tuned[1]["worker_digests"]
    assert opened(out).digest == opened(tuned[0] / "net").digest
    assert sorted(path.name for path in out.iterdir()) == ["backbone.safetensors", "summary.json"]
    assert json.loads((out / "summary.json").read_text()) == summary


def test_train_validates_on_unseen_rows_and_outlives_the_folder(pictures, tuned, tmp_path):
    folder = shutil.copytree(tuned[0] / "net", tmp_path / "net")
    seen, rows = seen_rows(pictures, opened(folder)), tuned[1]["rows"]
    assert (seen.sum(), rows["unseen"]) == (rows["training"] + rows["validation"], 18)

    overrides = {"features.backbone": str(folder)}
    run = train(pictures, tmp_path / "run", overrides=overrides, engine="local")
    assert run.backbones[0]["preprocessing"]["size"] == 32
    assert len(run.fitted.held_out.rows) and not seen[run.fitted.held_out.rows].any()

    test = pictures.with_name("test.csv")
    before = run.evaluate(test)
    shutil.rmtree(folder)
    shutil.rmtree(tmp_path / "cache")
    assert load(tmp_path / "run").evaluate(test) == before


def test_a_patient_is_wholly_seen_or_unseen(patients, small, tmp_path):
    summary = finetune(patients, tmp_path / "net", epochs=1, group="patient", **small)
    backbone = opened(tmp_path / "net")
    seen = seen_rows(patients, backbone).reshape(30, 3)
    assert summary["optimize"] == "hamming_score"
    assert (seen == seen[:, :1]).all()
    assert len(backbone.seen_groups) == seen[:, 0].sum() == 24


def test_tuning_again_remembers_what_was_seen(pictures, tuned, tmp_path):
    first = opened(tuned[0] / "net")
    finetune(pictures, tmp_path / "net", backbone=tuned[0] / "net", epochs=1, engine="local")
    second = opened(tmp_path / "net")
    assert first.seen_digests < second.seen_digests
    assert not seen_rows(pictures, second).all()


def test_the_weights_file_alone_remembers_too(pictures, tuned, tmp_path):
    folder = opened(tuned[0] / "net")
    file = opened("test_resnet", weights=str(tuned[0] / "net" / "backbone.safetensors"))
    assert (file.digest, file.seen_digests) == (folder.digest, folder.seen_digests)
    weights = str(tuned[0] / "net" / "backbone.safetensors")
    overrides = {"features": {"backbone": "test_resnet", "weights": weights, "size": 32}}
    run = train(pictures, tmp_path / "run", overrides=overrides, engine="local")
    assert not seen_rows(pictures, file)[run.fitted.held_out.rows].any()


def test_bfloat16_follows_float32(pictures, small, tmp_path):
    losses = [
        finetune(pictures, tmp_path / kind, epochs=1, precision=kind, **small)["history"][1]
        for kind in ("bfloat16", "float32")
    ]
    mixed, plain = (one["training_loss"] for one in losses)
    assert mixed != plain and mixed == pytest.approx(plain, rel=0.05)


def test_no_gain_is_said(pictures, small, tmp_path, monkeypatch, caplog):
    values = iter([0.9, 0.1])
    monkeypatch.setattr(
        "labelfleet.orchestrator.pipeline.fitting.Tuning.measure", lambda self, scores: next(values)
    )
    monkeypatch.setattr(logging.getLogger("labelfleet"), "propagate", True)
    finetune(pictures, tmp_path / "net", epochs=1, **small)
    assert "No epoch beat the head alone" in caplog.text
    key = "layer4.0.conv1.weight"
    assert np.array_equal(opened(tmp_path / "net").weights[key], load_file(small["weights"])[key])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "--epochs must be at least 1"),
        ({"blocks": "0"}, "--blocks is '0'"),
        ({"blocks": 99}, "has only 5"),
        ({"augment": "rotate"}, "none, shift, flip"),
        ({"unseen": 0}, "--unseen must lie"),
        ({"learning_rate": float("nan")}, "--learning-rate must lie"),
        ({"size": 8}, "--size cannot be 8"),
        ({"loss": "hinge"}, "--loss cannot be 'hinge'"),
        ({"optimize": "speed"}, "--optimize cannot be"),
        ({"backbone": "resnet81"}, "--backbone: timm has no model"),
        ({"backbone": "no/such/folder"}, "nor a folder that `finetune` wrote"),
        ({"backbone": "test_convnext"}, "weights are not those of"),
        ({"workers": 2}, "--workers need Ray"),
        ({"gpus_per_task": 0.5}, "whole GPU"),
    ],
)
def test_bad_options_are_refused(pictures, small, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        finetune(pictures, tmp_path / "net", **small | options)
    assert not (tmp_path / "net").exists()


def test_unfit_data_is_refused(patients, small, tmp_path):
    few, table = tmp_path / "few.csv", tmp_path / "table.csv"
    few.write_text("".join(patients.read_text().splitlines(keepends=True)[:31]))
    table.write_text("x,labels\n" + "".join(f"{n}.5,a;b{n % 2}\n" for n in range(40)))
    with pytest.raises(UserError, match="10 distinct images or groups"):
        finetune(few, tmp_path / "net", group="patient", **small)
    with pytest.raises(UserError, match="is a table"):
        finetune(table, tmp_path / "net", **small)
    with pytest.raises(UserError, match="--loss is for tags"):
        finetune(patients, tmp_path / "net", loss="asymmetric", **small)


def test_no_file_is_lost(pictures, small, tuned, tmp_path):
    with pytest.raises(UserError, match="add --overwrite"):
        finetune(pictures, tuned[0] / "net", **small)
    Path(tmp_path, "summary.json").write_text("mine")
    with pytest.raises(UserError, match="holds other files"):
        finetune(pictures, tmp_path, overwrite=True, **small)


def test_another_programs_checkpoint_is_not_lost(pictures, small, tmp_path):
    (tmp_path / "net").mkdir()
    file = Path(shutil.copy(small["weights"], tmp_path / "net" / "checkpoint.safetensors"))
    with pytest.raises(UserError, match="add --overwrite"):
        finetune(pictures, tmp_path / "net", **small)
    assert file.read_bytes() == Path(small["weights"]).read_bytes()


def test_a_damaged_folder_is_named(tuned, tmp_path):
    file = shutil.copytree(tuned[0] / "net", tmp_path / "net") / "backbone.safetensors"
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(UserError, match="damaged; fine-tune again"):
        opened(tmp_path / "net")
