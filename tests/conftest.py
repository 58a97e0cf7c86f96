"""Fixtures that many tests share. Nothing here needs a download."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

from labelfleet.orchestrator.engines.embedded import embedded_ray


@pytest.fixture(autouse=True)
def _private_cache_and_no_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("LABELFLEET_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    if not torch.cuda.is_available():  # some tests declare GPUs, to see how they are scheduled
        monkeypatch.setenv("LABELFLEET_SIMULATED_GPUS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    # scikit-learn's checks and torch's initial weights draw from the global generators.
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def ray_engine():
    """A real embedded Ray with two CPUs. While it is up, the default engine is Ray."""
    with embedded_ray(num_cpus=2, num_gpus=0, object_store_memory=300 * 2**20):
        from labelfleet.orchestrator.engines.on_ray import RayEngine

        yield RayEngine()


@pytest.fixture(scope="session")
def real_data():
    if "LABELFLEET_DATA" not in os.environ:
        pytest.skip("set LABELFLEET_DATA to the folder of the public data sets")
    return Path(os.environ["LABELFLEET_DATA"])


@pytest.fixture(scope="session")
def vgg_weights(tmp_path_factory):
    """VGG16's convolutions with random weights, for `features.weights`."""
    import timm
    from safetensors.torch import save_file

    with torch.device("meta"):
        shapes = timm.create_model("vgg16").state_dict()
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: torch.randn(like.shape, generator=generator) * (2 / max(like[0].numel(), 500)) ** 0.5
        for name, like in shapes.items()
        if name.startswith("features.")
    }
    path = tmp_path_factory.mktemp("weights") / "vgg16.safetensors"
    save_file(weights, path)
    return str(path)


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """A label file of 90 small tagged pictures; `test.csv`, beside it, has 30 more. Read-only."""
    from labelfleet.orchestrator.workflows.demo_pictures import draw_pictures

    folder = tmp_path_factory.mktemp("pictures")
    draw_pictures(folder / "train.csv", 90, test=False)
    draw_pictures(folder / "test.csv", 30, test=True)
    return folder / "train.csv"


@pytest.fixture(scope="session")
def tiny(vgg_weights):
    """Recipe overrides under which images cost a few milliseconds each."""
    return {"features.weights": vgg_weights, "features.size": 32}
