"""The pipeline on a real, embedded Ray."""

import os
from dataclasses import dataclass

import numpy as np
import pytest

from labelfleet import UserError, train
from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.methods.kernel import KernelClusters
from labelfleet.orchestrator.pipeline.fitting import fit_model
from labelfleet.workers.features import Features
from labelfleet.workers.units import Learner, Model
from tests.pipeline.made_up import as_tags, tagged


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
