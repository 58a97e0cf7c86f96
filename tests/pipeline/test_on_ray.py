"""The pipeline on a real, embedded Ray."""

import os
import shutil
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch

from labelfleet import UserError, train
from labelfleet.orchestrator import storage
from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.data.parquet_table import ParquetTable
from labelfleet.orchestrator.engines.on_ray import RayEngine
from labelfleet.orchestrator.features.cache import Cache
from labelfleet.orchestrator.features.tables import checks
from labelfleet.orchestrator.methods.kernel import KernelClusters
from labelfleet.orchestrator.pipeline.fitted import Fitted
from labelfleet.orchestrator.pipeline.fitting import fit_model
from labelfleet.workers.features import Features
from labelfleet.workers.runtime import cpu_formats
from labelfleet.workers.units import Learner, Model
from tests.pipeline.made_up import as_tags, rows_of, tagged, write_rows


@pytest.mark.parametrize("head", ["kernel", "dense", "conv"])
def test_ray_and_local_engines_give_the_same_predictions(
    head, ray_engine, pictures, tiny, tmp_path
):
    settings, runs = tiny | {"head.kind": head, "clusters.count": 4}, {}
    for engine in ("ray", "local"):
        places = {"engine": engine, "cache": tmp_path / f"{engine}-cache", "gpus_per_task": 0}
        run = train(pictures, tmp_path / engine, overrides=settings, **places)
        assert run.summary["engine"] == engine
        runs[engine] = run.predict(pictures.parent / "test", **places)
    assert runs["ray"].labels == runs["local"].labels
    assert np.hstack(runs["ray"].scores) == pytest.approx(np.hstack(runs["local"].scores), abs=1e-3)


@dataclass(frozen=True)
class Witness(Learner):
    """Notes which task it ran in, and where its features lay."""

    def fit(self, job, rows, watch, earlier):
        import ray

        shard = job.data.features.shard(0)
        return Model(
            info={
                "task": ray.get_runtime_context().get_task_id(),
                "process": os.getpid(),
                "objects": [reference.hex() for reference in job.data.features.shards],
                "copied": shard.flags.writeable or shard.flags.owndata,
            }
        )

    def score(self, model, schema, embedded, device):
        return np.zeros((len(embedded), schema.n_outputs), np.float32)


def test_each_cluster_is_one_task_and_all_read_one_copy_of_the_features(ray_engine, monkeypatch):
    x, y = tagged(1000, width=200, labels=12)
    monkeypatch.setattr(KernelClusters, "learner", lambda *_: Witness())
    recipe = Recipe(method="clusters", clusters={"count": 6})
    fitted = fit_model(Features.of(x), as_tags(y), recipe, ray_engine)
    notes = [model.info for model in fitted.members[0].models]
    assert len({note["task"] for note in notes}) == len(notes) == 6
    assert os.getpid() not in {note["process"] for note in notes}
    assert len({one for note in notes for one in note["objects"]}) == 1
    assert not any(note["copied"] for note in notes)


def test_a_mistake_found_in_a_task_reaches_the_user_as_it_is(ray_engine, pictures, tiny, tmp_path):
    with pytest.raises(UserError, match=r"^The weights are not those of vgg19"):
        train(pictures, tmp_path / "run", overrides=tiny | {"features.backbone": "vgg19"})


@pytest.fixture
def driver_reads(monkeypatch):
    """The files whose whole content the driver's process has read."""
    read, plain = [], storage.read_bytes
    monkeypatch.setattr(storage, "read_bytes", lambda one: read.append(str(one)) or plain(one))
    return read


def test_the_driver_reads_no_image_and_a_bad_one_is_named(
    ray_engine, pictures, tiny, tmp_path, driver_reads
):
    (tmp_path / "cut.png").write_bytes((pictures.parent / "train/0.png").read_bytes()[:200])
    data = write_rows(tmp_path / "a.csv", [*rows_of(pictures), ("cut.png", "red")])
    with pytest.raises(UserError, match=r"(?s)1 of 91.*row 91.*cut\.png"):
        train(data, tmp_path / "run", overrides=tiny)
    run = train(data, tmp_path / "run", overrides=tiny, skip_bad_images=True)
    assert run.evaluate(pictures.parent / "test.csv").metrics["auroc"] > 0.6
    assert not [file for file in driver_reads if file.endswith(".png")]


@pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs Linux's /proc")
def test_images_and_a_cache_that_only_the_driver_reaches_still_serve(
    ray_engine, pictures, tiny, tmp_path, monkeypatch
):
    shutil.copytree(pictures.parent, tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    hidden = "/proc/self/cwd"  # another folder in each process
    assert not ray_engine.can_write(hidden) and ray_engine.can_write(str(tmp_path))
    assert not ray_engine.can_read([f"{hidden}/data/test.csv"])
    scores = [
        train(
            f"{root}/data/test.csv", tmp_path / name, overrides=tiny, cache=f"{root}/{name}-cache"
        ).predict_proba(f"{root}/data/train", cache=f"{root}/{name}-cache")
        for name, root in (("hidden", hidden), ("shared", tmp_path))
    ]
    np.testing.assert_array_equal(*scores)
    assert Cache(tmp_path / "hidden-cache").describe()[0]["images"] == 120


@pytest.mark.parametrize("method", ["clusters", "ecc"])
def test_a_folder_of_parquet_files_never_enters_the_driver(
    ray_engine, tmp_path, monkeypatch, method
):
    x, y = tagged(900)
    frame = pd.DataFrame(x).add_prefix("x").assign(labels=[list(map(str, *r.nonzero())) for r in y])
    (tmp_path / "data").mkdir()
    for start in range(0, 900, 300):
        frame[start : start + 300].to_parquet(tmp_path / f"data/{start}.parquet", index=False)
    whole = train(frame, tmp_path / "whole", overrides={"method": method}, engine="local")
    expected = whole.evaluate(frame, engine="local").metrics
    for owner, name in ((Features, "shard"), (Fitted, "scores")):
        monkeypatch.setattr(owner, name, None)  # in this process alone
    sizes, read = [], ParquetTable.read
    monkeypatch.setattr(checks, "SAMPLE_ROWS", 50)  # on which the driver looks for blank columns
    monkeypatch.setattr(ParquetTable, "read", lambda one: sizes.append(one.shape[0]) or read(one))
    run = train(tmp_path / "data", tmp_path / "run", overrides={"method": method})
    assert run.evaluate(tmp_path / "data").metrics == pytest.approx(expected, abs=5e-3)
    assert len(run.predict(tmp_path / "data")) == 900
    assert sizes == [50, 50]


def test_the_workers_processors_choose_the_precision(ray_engine, monkeypatch):
    own = cpu_formats()
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: not own.bfloat16)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    assert cpu_formats() != own == RayEngine().cpu_formats
