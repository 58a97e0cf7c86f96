"""Each recipe and workflow on a GPU, beside the same on the CPU. They need no Ray or download."""

import logging

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from labelfleet import UserError, finetune, load, sweep, train
from labelfleet.orchestrator.engines.local import LocalEngine
from tests.pipeline.image_text import tiny_model
from tests.pipeline.made_up import tagged, write_table
from tests.pipeline.test_features import assert_close, featurize

pytestmark = pytest.mark.gpu

GPU, CPU = {"engine": "local"}, {"engine": "local", "gpus_per_task": 0}


def random_weights(name, folder):
    options = {"zero_init_last": False} if "resnet" in name else {}
    save_file(timm.create_model(name, **options).state_dict(), folder / "weights.safetensors")
    return str(folder / "weights.safetensors")


def scores_on_both(data, new, folder, **options):
    """Of a run that was trained on the GPU and one that was trained on the CPU."""
    runs = {"gpu": GPU, "cpu": CPU}
    return [
        train(data, folder / name, **options, **on).predict_proba(
            new, cache=folder / f"{name}-cache", **on
        )
        for name, on in runs.items()
    ]


@pytest.mark.parametrize("name", ["resnet18", "vit_small_patch14_dinov2", "siglip", "clip"])
def test_each_kind_of_backbone_gives_the_features_of_a_cpu(name, pictures, tmp_path):
    paths = sorted(map(str, (pictures.parent / "test").iterdir()))[:6]
    if name in ("siglip", "clip"):
        settings = {"features.backbone": tiny_model(name, tmp_path)}
    else:
        weights = random_weights(name, tmp_path)
        settings = {"features": {"backbone": name, "weights": weights, "size": 56}}
    exact = featurize(paths, settings | {"features.precision": "float32"})
    assert_close(featurize(paths, settings, gpu_share=1), exact, 0.03)


def test_the_default_recipe_scores_as_on_a_cpu(pictures, tiny, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "labelfleet"):
        gpu, cpu = scores_on_both(pictures, pictures.parent / "test", tmp_path, overrides=tiny)
    assert "in float16 on cuda" in caplog.text
    assert np.abs(gpu - cpu).mean() < 0.02
    moved = load(tmp_path / "gpu").predict_proba(pictures.parent / "test", **CPU)
    assert np.abs(gpu - moved).mean() < 0.02


def test_the_papers_recipe_scores_as_on_a_cpu(pictures, tiny, tmp_path):
    settings = tiny | {"features.size": 64, "clusters.count": 2, "head.epochs": 3}
    test = pictures.parent / "test"
    gpu = train(pictures, tmp_path / "run", recipe="paper", overrides=settings, **GPU)
    found = [gpu.predict_proba(test, **on) for on in (GPU, CPU)]
    assert found[0].std() > 0.01
    np.testing.assert_allclose(*found, atol=0.05)


def test_names_and_a_blend_score_as_on_a_cpu(pictures, tmp_path):
    settings = {"features.backbone": tiny_model("siglip", tmp_path), "head.blend": True}
    test = pictures.parent / "test"
    gpu, cpu = scores_on_both(pictures, test, tmp_path, overrides=settings)
    assert np.abs(gpu - cpu).mean() < 0.05


@pytest.mark.parametrize("recipe", ["default", "fast", "best", "ecc"])
def test_a_table_scores_as_on_a_cpu(recipe, tmp_path):
    table = write_table(tmp_path / "table.csv", *tagged(400))
    gpu, cpu = scores_on_both(table, table, tmp_path, recipe=recipe)
    assert np.abs(gpu - cpu).mean() < 0.03


def test_a_sweep_tries_windows_and_losses(pictures, tiny, tmp_path):
    space = {"pooling.window": [16, 32], "head.loss": ["bce", "asymmetric"]}
    settings = tiny | {"head.kind": "conv", "head.epochs": 3}
    trials = sweep(pictures, tmp_path / "sweep", space=space, overrides=settings, **GPU)
    assert len({trial.score for trial in trials.leaderboard.trials}) > 1
    assert all(0 < trial.score <= 1 for trial in trials.leaderboard.trials)


def test_fine_tuning_beats_the_head_alone(pictures, tmp_path):
    backbone = {"backbone": "test_resnet", "weights": random_weights("test_resnet", tmp_path)}
    options = {"size": 32, "epochs": 30, "blocks": "all", "augment": "none"}
    before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    head, *epochs = finetune(pictures, tmp_path / "net", **backbone, **options, **GPU)["history"]
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > before
    assert min(epoch["validation_loss"] for epoch in epochs) < 0.95 * head["validation_loss"]


def test_a_full_gpu_is_a_clear_error():
    def fill(*, device):
        return torch.empty(2**45, device=device)

    with pytest.raises(UserError, match="out of memory on the cuda device"):
        list(LocalEngine().map(fill, [()], 1, True))
