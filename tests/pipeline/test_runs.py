"""`train`, `load`, `predict`, `evaluate` and `cv`, from files to figures."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import f1_score

from labelfleet import UserError, cross_validate, load, train
from tests.pipeline.made_up import rows_of, tagged, write_rows, write_table

KERNEL = {"method": "clusters"}
DENSE = {"head.kind": "dense", "head.hidden": 32}


@pytest.mark.parametrize("head", ["kernel", "dense", "conv"])
def test_a_moved_run_predicts_the_same_without_its_weights_file(head, pictures, tiny, tmp_path):
    weights = shutil.copy(tiny["features.weights"], tmp_path)
    settings = tiny | {"features.weights": weights, "head.kind": head}
    run = train(pictures, tmp_path / "run", overrides=settings, engine="local")
    before = run.predict_proba(pictures.parent / "test")
    (tmp_path / "run").rename(tmp_path / "moved")
    (tmp_path / "vgg16.safetensors").unlink()
    after = load(tmp_path / "moved").predict_proba(pictures.parent / "test", cache=tmp_path / "new")
    assert before.shape == (30, len(run.labels)) and (before == after).all()
    kinds = {path.suffix for path in (tmp_path / "moved").rglob("*") if path.is_file()}
    assert kinds <= {".json", ".yaml", ".safetensors", ".html"}


def test_evaluate_measures_what_predict_says_and_counts_a_new_label_as_missed(tmp_path):
    x, y = tagged(600, labels=9)
    run = train(
        write_table(tmp_path / "a.csv", x[:400], y[:400, :8]), tmp_path / "run", overrides=KERNEL
    )
    test = write_table(tmp_path / "b.csv", x[400:], y[400:])
    predicted = np.array([[f"t{j}" in tags for j in range(9)] for tags in run.predict(test).labels])
    found = load(tmp_path / "run").evaluate(test).metrics["samples_f1"]
    assert found == pytest.approx(f1_score(y[400:], predicted, average="samples", zero_division=1))
    assert found > 0.6
    best = run.predict(test, top_k=3)
    assert all(len(scores) == 3 and scores == sorted(scores)[::-1] for scores in best.scores)


@pytest.mark.parametrize("settings", [KERNEL, KERNEL | {"head.landmarks": 100}, DENSE])
def test_shuffled_labels_are_reported_at_chance_despite_planted_copies(settings, tmp_path):
    x, y = tagged(2500, width=40)
    y = np.random.default_rng(1).permutation(y)
    data = write_table(tmp_path / "a.csv", np.tile(x, (2, 1)), np.tile(y, (2, 1)))
    summary = train(data, tmp_path / "run", overrides=settings, engine="local").summary
    assert summary["metrics"]["auroc"] == pytest.approx(0.5, abs=0.1)
    assert summary["metrics"]["samples_f1"] < summary["baseline"]["samples_f1"] + 0.05


def test_a_group_column_keeps_near_copies_from_flattering_the_figures(tmp_path):
    x, y = tagged(300, width=40, noise=100)
    x = np.repeat(x, 3, 0) + np.random.default_rng(0).normal(0, 0.01, (900, 40))
    data = write_table(tmp_path / "a.csv", x, np.repeat(y, 3, 0), who=np.arange(900) // 3)
    parted = train(data, tmp_path / "a", overrides=KERNEL, ignore="who")
    together = train(data, tmp_path / "b", overrides=KERNEL, group="who")
    assert parted.metrics["auroc"] > 0.95 and together.metrics["auroc"] < 0.6


def test_untagged_images_mostly_get_no_tag(pictures, tiny, tmp_path):
    random, blanks = np.random.default_rng(0), []
    for number in range(120):
        noise = random.integers(40, 120, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(noise).resize((80, 80)).save(tmp_path / f"{number}.png")
        blanks.append(str(tmp_path / f"{number}.png"))
    data = write_rows(tmp_path / "a.csv", rows_of(pictures) + [(path, "") for path in blanks[:90]])
    run = train(data, tmp_path / "run", overrides=tiny)
    assert np.mean([not tags for tags in run.predict(blanks[90:]).labels]) >= 0.9
    assert np.mean([bool(tags) for tags in run.predict(pictures.parent / "test").labels]) >= 0.9


def test_an_image_in_both_files_is_validated_on_and_not_trained_on(pictures, tiny, tmp_path):
    valid = write_rows(
        tmp_path / "v.csv", rows_of(pictures)[:10] + rows_of(pictures.parent / "test.csv")
    )
    run = train(pictures, tmp_path / "run", overrides=tiny, valid=valid)
    assert run.fitted.training_rows == len(run.fitted.members[0].shared.arrays["points"]) == 80
    assert len(run.fitted.held_out.rows) == 40


def test_bad_images_are_all_named_or_skipped_without_shifting_a_row(pictures, tiny, tmp_path):
    (tmp_path / "broken.png").write_bytes((pictures.parent / "train/0.png").read_bytes()[:200])
    rows = rows_of(pictures)
    data = write_rows(tmp_path / "a.csv", [("gone.png", "red"), *rows, ("broken.png", "red")])
    with pytest.raises(UserError, match=r"(?s)2 of 92.*gone\.png.*broken\.png"):
        train(data, tmp_path / "run", overrides=tiny)
    assert not (tmp_path / "run").exists()
    run = train(data, tmp_path / "run", overrides=tiny, skip_bad_images=True)
    assert load(tmp_path / "run").summary["skipped_images"] == ["gone.png", "broken.png"]
    predicted = run.predict(data, skip_bad_images=True)
    assert predicted.labels == [[], *run.predict([path for path, _ in rows]).labels, []]


def test_rare_labels_left_out_still_count_but_a_subset_defines_the_task(tmp_path):
    x, y = tagged(500)
    data = write_table(tmp_path / "a.csv", x, y)
    fourth = np.sort(y.sum(0))[-4]
    common = train(data, tmp_path / "a", overrides=KERNEL | {"labels.min_count": int(fourth)})
    subset = train(
        data, tmp_path / "b", overrides=KERNEL | {"labels": {"subset": "commonest", "count": 4}}
    )
    assert common.labels == subset.labels and len(subset.labels) == 4
    assert len(common.evaluate(data).details) == len(common.summary["per_label"]) == 8
    assert len(subset.evaluate(data).details) == len(subset.summary["per_label"]) == 4


def test_a_finished_run_is_replaced_only_on_request_and_only_by_a_whole_one(tmp_path):
    x, y = tagged(200)
    data, out = write_table(tmp_path / "a.csv", x, y), tmp_path / "run"
    before = train(data, out, overrides=KERNEL).predict_proba(data)
    with pytest.raises(UserError, match="--overwrite"):
        train(data, out, overrides=KERNEL)
    with pytest.raises(UserError, match="min_count"):
        train(data, out, overrides={"labels.min_count": 999}, overwrite=True)
    assert (load(out).predict_proba(data) == before).all()
    train(data, out, overrides=DENSE | {"clusters.count": 3}, overwrite=True)
    assert len(list((out / "models").iterdir())) == 4 and not (out / "unfinished").exists()
    with pytest.raises(UserError, match="other files"):
        train(data, tmp_path, overrides=KERNEL, overwrite=True)


def test_a_damaged_or_newer_run_is_refused(tmp_path):
    out = tmp_path / "run"
    train(write_table(tmp_path / "a.csv", *tagged(100)), out, overrides=KERNEL)
    next((out / "models").iterdir()).write_bytes(b"cut")
    with pytest.raises(UserError, match="damaged"):
        load(out)
    (out / "manifest.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="newer"):
        load(out)


@pytest.mark.parametrize("rows", [2, 5, 7, 13])
@pytest.mark.parametrize("settings", [KERNEL, DENSE])
def test_a_handful_of_rows_still_trains(rows, settings, tmp_path):
    x, y = tagged(rows)
    y[:, 0], y[0, 1] = True, True
    data = write_table(tmp_path / "a.csv", x, y)
    run = train(data, tmp_path / "run", overrides=settings)
    assert all("t0" in tags for tags in run.predict(data).labels)


def test_a_fold_of_cv_equals_training_and_evaluating_by_hand(tmp_path):
    x, y = tagged(300)
    data = write_table(tmp_path / "a.csv", x, y, part=np.arange(300) // 100)
    found = cross_validate(data, fold_column="part", overrides=KERNEL)
    run = train(
        write_table(tmp_path / "b.csv", x[100:], y[100:]), tmp_path / "run", overrides=KERNEL
    )
    expected = run.evaluate(write_table(tmp_path / "c.csv", x[:100], y[:100])).metrics
    assert found["folds"] == 3 and found["per_fold"][0] == pytest.approx(expected, abs=1e-3)


def test_the_paper_recipe_runs_at_its_full_size(pictures, vgg_weights, tmp_path):
    data = write_rows(tmp_path / "a.csv", rows_of(pictures)[:3])
    settings = {"features.weights": vgg_weights, "head.epochs": 2}
    run = train(data, tmp_path / "run", recipe="paper", overrides=settings, engine="local")
    assert run.fitted.members[0].models[0].arrays["spatial"].shape[1] == 61
    [shard, *_] = (tmp_path / "cache").rglob("*.npz")
    assert np.load(shard)["values"].shape[1:] == (25, 25, 64) and run.fitted.rule.threshold == 0.5
