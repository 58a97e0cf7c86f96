"""Several clusters in one task, and tasks that run out of memory."""

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.metrics import roc_auc_score

from labelfleet import train
from labelfleet.orchestrator.config.recipe import ImageFeatures
from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.features.images import backbones
from labelfleet.orchestrator.features.images.weights import load_pretrained
from labelfleet.workers.errors import UserError
from labelfleet.workers.heads import neural
from labelfleet.workers.heads.networks import AdamW
from labelfleet.workers.runtime import run_task
from labelfleet.workers.targets import Schema, Targets
from labelfleet.workers.vision import extraction
from tests.pipeline.made_up import as_tags, fit, tagged

DENSE = {"head.kind": "dense", "head.hidden": 32, "head.epochs": 12, "head.patience": 1}
DENSE |= {"head.learning_rate": 0.01, "clusters.count": 5}


class CountingEngine(LocalEngine):
    def map(self, function, calls, count, gpu):
        self.tasks = count
        return super().map(function, calls, count, gpu)


def problem(kind):
    x, y = tagged(150, width=16, labels=12)
    if kind == "sparse":
        blank = np.random.default_rng(0).random(y.shape) < 0.2
        return sparse.csr_array(x * (x > 0)), as_tags(y & ~blank, blank), DENSE
    if kind == "classes":
        classes = tuple(tuple("abcd"[: 2 + target % 3]) for target in range(6))
        codes = np.stack([x[:, t : t + len(own)].argmax(1) for t, own in enumerate(classes)], 1)
        return x, Targets.from_codes(Schema(tuple("uvwxyz"), classes), codes), DENSE
    if kind == "conv":
        maps = np.tile(x[:, None, None], (1, 3, 3, 1)).astype(np.float16)
        return maps, as_tags(y), DENSE | {"head.kind": "conv", "head.learning_rate": 0.002}
    if kind == "redundant":
        return x, as_tags(y), DENSE | {"clusters.strategy": "redundant", "clusters.copies": 2}
    return x, as_tags(y), {"clusters.count": 5} if kind == "kernel" else DENSE


@pytest.mark.parametrize("kind", ["dense", "sparse", "classes", "conv", "redundant", "kernel"])
def test_packed_clusters_learn_what_they_would_alone(kind, monkeypatch):
    monkeypatch.setattr(neural, "fastest_precision", lambda device: "float32")
    x, targets, settings = problem(kind)
    engine = CountingEngine(0, cores=1)
    alone = fit(x, targets, settings, engine)
    assert engine.tasks == 5
    packed = fit(x, targets, settings | {"clusters.pack": 3}, engine)
    assert engine.tasks == 2
    epochs = [[m.info.get("epochs") for m in one.members[0].models] for one in (alone, packed)]
    assert epochs[0] == epochs[1]
    assert kind != "dense" or len(set(epochs[0][:3])) > 1  # so a unit did leave a stack early
    np.testing.assert_allclose(packed.scores(x), alone.scores(x), atol=2e-3)
    np.testing.assert_allclose(packed.held_out.scores, alone.held_out.scores, atol=2e-3)


def test_a_network_that_stays_in_a_stack_follows_torchs_optimizer():
    start = torch.randn(3, 5, generator=torch.Generator().manual_seed(0))
    ours, weight = AdamW({"w": start.clone()}, 0.1), start[2].clone().requires_grad_()
    theirs = torch.optim.AdamW([weight], 0.1)
    for step in range(4):
        if step == 2:
            ours.keep([0, 2])
        ours.step(ours.weights["w"].sin().sum())
        theirs.zero_grad()
        weight.sin().sum().backward()
        theirs.step()
    assert torch.allclose(ours.weights["w"][1], weight, atol=1e-6)


def test_featurizing_halves_its_batch_until_it_fits_or_says_that_it_cannot(
    pictures, vgg_weights, monkeypatch
):
    vgg = load_pretrained("vgg16", ImageFeatures(weights=vgg_weights, size=32))
    extractor = extraction.Extractor(vgg.name, vgg.digest, vgg.preprocessing, "float32")
    images = [(pictures.parent / f"test/{n}.png").read_bytes() for n in range(8)]
    task = (
        extraction.extract,
        1,
        "cpu",
        extractor,
        vgg.weights,
        [*map(vgg.preprocessing.pixels, images)],
        [0],
    )
    [roomy], backbone = run_task(*task), extraction.shared_backbone(extractor, vgg.weights, "cpu")

    def cramped(inputs):
        return backbone(inputs) if len(inputs) <= most else torch.empty(2**60, dtype=torch.uint8)

    cramped.best_batch_pixels = backbone.best_batch_pixels
    monkeypatch.setattr(extraction, "shared_backbone", lambda *_: cramped)
    for most in (3, 1):  # noqa: B007
        np.testing.assert_allclose(run_task(*task)[0].values, roomy.values, atol=2e-3)
    most = 0
    with pytest.raises(UserError, match="ran out of memory"):
        run_task(*task)


@pytest.mark.parametrize(
    "message",
    ["CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "CUBLAS_STATUS_ALLOC_FAILED"],
)
def test_a_cuda_librarys_failed_allocation_is_out_of_memory(message):
    def fail(*, device):
        raise RuntimeError(f"CUDA error: {message}")

    with pytest.raises(UserError, match="ran out of memory"):
        run_task(fail, 1, "cpu")


@pytest.mark.gpu
def test_a_pack_learns_on_a_gpu():
    x, y = tagged(900)
    model = fit(x[:600], as_tags(y[:600]), DENSE | {"clusters.pack": 5}, LocalEngine(1))
    assert roc_auc_score(y[600:], model.scores(x[600:], "cuda")) > 0.9


def fill_the_gpu(*, device):
    return torch.empty(2**45, device=device)


def report_device(*, device):
    return torch.ones(1, device=device).device.type


@pytest.mark.gpu
def test_ray_tasks_run_on_the_gpu_and_a_full_one_is_a_clear_error():
    from labelfleet.orchestrator.engines.embedded import embedded_ray
    from labelfleet.orchestrator.engines.on_ray import RayEngine

    with embedded_ray(num_cpus=2):
        engine = RayEngine()
        assert list(engine.map_in_order(report_device, [()] * 2, 2, True)) == ["cuda"] * 2
        assert list(engine.map_in_order(report_device, [()], 1, False)) == ["cpu"]
        with pytest.raises(UserError, match="out of memory with a node to itself"):
            list(engine.map(fill_the_gpu, [()], 1, True))


@pytest.mark.gpu
def test_images_stream_through_actors_on_the_gpu(pictures, tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(backbones.SHARD_PIXELS, "cuda", 4 * 32**2)
    settings = tiny | {"features.precision": "float32"}
    scores = [
        train(pictures, tmp_path / name, overrides=settings, **places).predict_proba(
            pictures.parent / "test", **places
        )
        for name, places in (
            ("gpu", {"engine": "ray", "cache": tmp_path / "gpu-cache"}),
            ("cpu", {"engine": "local", "gpus_per_task": 0}),
        )
    ]
    np.testing.assert_allclose(*scores, atol=0.02)
