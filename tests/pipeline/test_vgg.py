"""The ways of computing VGG's stages, each against torch's own convolutions."""

import os
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from labelfleet import load, train
from labelfleet.orchestrator.config.recipe import ImageFeatures
from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.features.images import backbones as featurizer
from labelfleet.orchestrator.features.images import weights
from labelfleet.orchestrator.features.images.backbones import Backbones
from labelfleet.orchestrator.features.images.weights import load_pretrained
from labelfleet.orchestrator.runs import backbones
from labelfleet.workers.runtime import CpuFormats
from labelfleet.workers.vision import vgg
from labelfleet.workers.vision.canvas import Canvas
from labelfleet.workers.vision.winograd import WinogradStage

seeded = settings(max_examples=30, derandomize=True, deadline=None)


def convolutions(*widths):
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Conv2d(*pair, 3, padding=1) for pair in pairwise(widths))
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)
    return list(layers.requires_grad_(False))


def reference(layers, maps):
    for layer in layers:
        maps = layer(maps).relu()
    return maps.mean((2, 3)), nn.functional.max_pool2d(maps, 2)


def narrow_vgg():
    layers = convolutions(3, *[32] * 13)
    return [layers[start:stop] for start, stop in [(0, 2), (2, 4), (4, 7), (7, 10), (10, 13)]]


def error(found, expected):
    assert found.shape == expected.shape
    return float((found - expected).norm() / expected.norm())


@seeded
@given(
    widths=st.sampled_from([(3, 32, 32), (32, 48), (32, 272, 32)]),
    shape=st.tuples(st.integers(1, 3), st.integers(2, 70), st.integers(2, 70)),
)
def test_winograd_equals_convolution_at_any_shape(widths, shape):
    layers = convolutions(*widths)
    maps = torch.rand(shape[0], widths[0], *shape[1:])
    for found, expected in zip(WinogradStage(layers)(maps), reference(layers, maps), strict=True):
        assert error(found, expected) < 2e-4


@pytest.fixture(scope="module")
def stages_by_precision():
    return {name: vgg.fastest_stages(narrow_vgg(), name, "cpu") for name in ("float32", "int8")}


@seeded
@given(
    side=st.sampled_from([224, 331, 400]),
    corner=st.tuples(st.integers(0, 223), st.integers(0, 223)),
    size=st.tuples(st.integers(0, 150), st.integers(0, 400)),
    precision=st.sampled_from(["float32", "int8"]),
)
def test_skipping_the_padding_changes_nothing(stages_by_precision, side, corner, size, precision):
    stages, blank = stages_by_precision[precision], torch.full((1, 3, side, side), -2.0)
    images = blank.repeat(2, 1, 1, 1)
    torch.manual_seed(0)
    images[0, :, corner[0] :, corner[1] :][:, : size[0], : size[1]].normal_()
    found = Canvas(stages, [2, 2, 3, 3, 3], blank).maps(images)
    expected = vgg.through(stages, images)[1]
    assert (found - expected).abs().max() <= (0 if precision == "int8" else 1e-3 * expected.max())


def test_a_small_picture_costs_a_small_part_of_its_square():
    seen, blank = [], torch.zeros(1, 3, 800, 800)

    def counted(stage):
        return lambda maps: seen.append(maps[0, 0].numel()) or stage(maps)

    canvas = Canvas([counted(vgg.plain_stage(one)) for one in narrow_vgg()], [2, 2, 3, 3, 3], blank)
    picture = blank.clone()
    picture[..., 336:464, 304:496] = 1
    canvas.maps(picture)
    whole, again = seen[:5], len(seen)
    canvas.maps(picture)
    assert sum(seen[again:]) < 0.1 * sum(whole)


def test_int8_gives_an_image_the_same_features_in_any_company(stages_by_precision):
    torch.manual_seed(0)
    images = torch.randn(3, 3, 64, 48) * torch.tensor([0.1, 1, 2]).view(3, 1, 1, 1)
    alone, together = (vgg.through(stages_by_precision["int8"], x)[0] for x in (images[:1], images))
    assert torch.equal(torch.cat(alone, 1)[0], torch.cat(together, 1)[0])


def test_the_int8_runtime_leaves_no_telemetry_behind(tmp_path):
    script = (
        "import torch; from labelfleet.workers.vision.quantized import QuantizedStage as Stage;"
        "layers = [torch.nn.Conv2d(3, 8, 3).requires_grad_(False)];"
        "Stage(layers, [1, 1], True, True)(torch.zeros(1, 3, 8, 8))"
    )
    home = tmp_path / "home"
    home.mkdir()
    # The runtime stays quiet by itself where it sees a CI system's variables, so none is passed.
    environment = {"HOME": str(home), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert list(home.iterdir()) == []


@pytest.mark.parametrize(
    ("abilities", "from_hub", "blocks", "device", "integers"),
    [
        (["avx512_vnni"], True, [0], "cpu", True),
        (["avx_vnni"], True, [0], "cpu", True),
        (["avx2"], True, [0], "cpu", False),
        (["avx512_vnni", "amx_tile"], True, [0], "cpu", False),
        (["avx512_vnni"], False, [0], "cpu", False),
        (["avx512_vnni"], True, [0, 8], "cpu", False),
        (["avx512_vnni"], True, [0], "cuda", False),
    ],
)
def test_int8_is_chosen_only_where_it_is_quick_and_known_to_be_accurate(
    vgg_weights, monkeypatch, abilities, from_hub, blocks, device, integers
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(abilities, True))
    backbone = load_pretrained("vgg16", ImageFeatures(weights=vgg_weights))
    backbone = replace(backbone, from_hub=from_hub)
    engine = LocalEngine()
    engine.device = device
    chosen = Backbones([], "auto", None).extractor(backbone, blocks, engine)
    assert (chosen.precision == "int8") == integers


@pytest.mark.parametrize("trained_in_int8", [True, False])
def test_a_run_gives_the_same_scores_on_a_cpu_that_prefers_another_precision(
    pictures, tiny, tmp_path, monkeypatch, trained_in_int8
):
    def on_cpu(with_vnni):
        monkeypatch.setattr(LocalEngine, "cpu_formats", CpuFormats(False, with_vnni))

    def from_hub(name, settings):
        return replace(load_pretrained(name, settings), from_hub=True)

    def scores(cache):
        return load(tmp_path / "run").predict_proba(pictures, cache=tmp_path / cache)

    stored = weights.read_weights("vgg16", tiny["features.weights"])
    monkeypatch.setattr(featurizer, "load_pretrained", from_hub)
    monkeypatch.setattr(backbones, "read_weights", lambda name: stored)
    on_cpu(with_vnni=trained_in_int8)
    run = train(pictures, tmp_path / "run", overrides=tiny, engine="local", gpus_per_task=0)
    assert (run.backbones[0]["precision"] == "int8") == trained_in_int8
    at_home = scores("home")
    on_cpu(with_vnni=not trained_in_int8)
    assert (scores("away") == at_home).all()
