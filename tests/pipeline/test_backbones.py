"""Backbones other than VGG: their sizes, their compiled form, and those that know words."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from labelfleet import UserError, finetune, train
from labelfleet.orchestrator.config.recipe import ImageFeatures
from labelfleet.orchestrator.features.cache import Cache
from labelfleet.orchestrator.features.images import picture_sizes, texts
from labelfleet.orchestrator.features.images.picture_sizes import timm_preprocessing
from labelfleet.orchestrator.features.images.weights import load_pretrained
from labelfleet.workers.vision.backbones import Backbone, build_backbone, timm_depths, timm_network
from labelfleet.workers.vision.compiled import compiled_backbone
from tests.pipeline.image_text import tiny_model
from tests.pipeline.test_features import assert_close, featurize

SHAPES = [(48, 80), (64, 32), (32, 32), (96, 96)]


def smallest(family):
    names = timm.list_models(module=family, pretrained=True)
    marks = ("atto", "nano", "tiny", "xxs", "18", "b0", "small")
    return next((name for mark in (*marks, "") for name in names if mark in name), None)


# Gemma's network reads its values, so its dry run needs a CPU and takes many seconds.
FAMILIES = [family for family in timm.list_modules() if smallest(family) and "gemma" not in family]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_of_each_timm_family_runs_on_any_picture(family, monkeypatch):
    name = smallest(family)
    with torch.device("meta"):
        model = timm_network(name).eval()
    monkeypatch.setattr(picture_sizes, "_network", lambda *_: model)
    preprocessing = timm_preprocessing(name, timm.get_pretrained_cfg(name), ImageFeatures())
    sizes = {preprocessing.resized(Image.new("RGB", size)).size for size in [(640, 427), (9, 20)]}
    with torch.device("meta"), torch.no_grad():
        found = [timm_depths(model, torch.zeros(2, 3, h, w), torch.abs)[0] for w, h in sizes]
    assert len({torch.cat(vectors, 1).shape for vectors in found}) == 1


def test_a_size_that_a_network_cannot_read_is_refused_with_a_message():
    with pytest.raises(UserError, match=r"inception_v3.* cannot be used at this size"):
        load_pretrained("inception_v3", ImageFeatures(size=40))


def untrained(name):
    weights = timm.create_model(name, num_classes=0).state_dict()
    return build_backbone(name, {k: v.numpy() for k, v in weights.items()}, "float32", "cpu")


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_compiled_backbone_equals_torchs_from_several_threads_and_is_kept(name, tmp_path):
    plain, file = untrained(name), str(tmp_path / "compiled/model")
    compiled_backbone(lambda: plain, SHAPES, "float32", file)
    compiled = compiled_backbone(None, SHAPES, "float32", file)
    images = [torch.randn(n, 3, 16 * h, 16 * w) for n, h, w in [(1, 2, 7), (3, 10, 10), (2, 5, 3)]]
    with ThreadPoolExecutor(3) as pool, torch.no_grad():
        for (vectors, maps), batch in zip(pool.map(compiled, images * 2), images * 2, strict=True):
            expected = plain(batch)
            assert_close(torch.cat(vectors, 1).numpy(), torch.cat(expected[0], 1).numpy())
            assert_close(maps.numpy(), expected[1].numpy())
    (tmp_path / "compiled/model.xml").write_text("<cut")
    assert compiled_backbone(lambda: plain, SHAPES, "float32", file) is not None


def test_any_backbone_runs_in_int8_near_its_float32_values(pictures, tmp_path):
    save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "w.safetensors")
    settings = {"backbone": "test_resnet", "weights": str(tmp_path / "w.safetensors")}
    paths = [str(pictures.parent / f"test/{number}.png") for number in range(4)]
    rounded, exact = (
        featurize(paths, {"features": settings | {"precision": one}}) for one in ("int8", "float32")
    )
    assert 0 < np.linalg.norm(rounded - exact) < 0.1 * np.linalg.norm(exact)


def test_a_network_whose_trace_is_wrong_at_other_shapes_stays_on_torch():
    class Branching(Backbone):
        def forward(self, images):
            return [images.mean((2, 3)) * (2 if images.shape[2] > 50 else 1)], images

    assert compiled_backbone(Branching, SHAPES, "float32", None) is None


def test_openvino_leaves_no_telemetry_behind(tmp_path):
    code = "import sys, labelfleet.workers.vision.compiled\n"
    code += "assert not sys.modules['openvino_telemetry']"
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"HOME": str(tmp_path)}, check=True
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_image_and_text_vectors_give_the_cosines_of_transformers(kind, tmp_path_factory, tmp_path):
    from transformers import AutoModel, AutoTokenizer

    folder = tiny_model(kind, tmp_path_factory.getbasetemp())
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    settings = {"features.backbone": folder, "features.precision": "float32"}
    [vector] = featurize([str(tmp_path / "a.png")], settings)
    backbone = load_pretrained(folder, ImageFeatures())
    names = texts.text_vectors(backbone, ["Red", "two_blue"], Cache())

    prompts = ["a photo of red.", "red", "a photo of two blue.", "two blue"]
    tokens = AutoTokenizer.from_pretrained(folder)(prompts, padding="max_length", max_length=8)
    images = (torch.tensor(pixels).permute(2, 0, 1)[None] / 255 - 0.5) / 0.25
    with torch.no_grad():
        output = AutoModel.from_pretrained(folder)(torch.tensor(tokens.input_ids), images)
    assert_close(vector[:16] / np.linalg.norm(vector[:16]), output.image_embeds[0].numpy())
    expected = torch.nn.functional.normalize(output.text_embeds.view(2, 2, -1).mean(1))
    assert_close(names, expected.numpy(), 0.05)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(texts, "_encode", None)
        assert (texts.text_vectors(backbone, ["two_blue"], Cache()) == names[1]).all()


def test_an_openclip_model_gives_the_cosines_of_its_library(tmp_path):
    import open_clip

    tower = {"width": 16, "layers": 2}
    vision = tower | {"head_width": 8, "image_size": 32, "patch_size": 8}
    config = {"embed_dim": 16, "vision_cfg": vision, "text_cfg": tower | {"heads": 2}}
    model, colours = open_clip.CLIP(**config).eval(), {"mean": [0.5] * 3, "std": [0.25] * 3}
    save_file(model.state_dict(), tmp_path / "open_clip_model.safetensors")
    described = json.dumps({"model_cfg": config, "preprocess_cfg": colours})
    (tmp_path / "open_clip_config.json").write_text(described)
    Image.new("RGB", (32, 32), "red").save(tmp_path / "a.png")
    settings = {"features.backbone": str(tmp_path), "features.precision": "float32"}
    [vector] = featurize([str(tmp_path / "a.png")], settings)
    [name] = texts.text_vectors(load_pretrained(str(tmp_path), ImageFeatures()), ["red"], Cache())
    with torch.no_grad():
        images = torch.tensor([2.0, -2, -2]).view(1, 3, 1, 1).expand(1, 3, 32, 32)
        assert_close(vector[:16], model.encode_image(images)[0].numpy())
        expected = model.encode_text(open_clip.tokenize(["a photo of red.", "red"]), True).mean(0)
    assert_close(name, (expected / expected.norm()).numpy())


def test_an_image_and_text_backbone_can_be_fine_tuned(pictures, tmp_path_factory, tmp_path):
    folder = tiny_model("siglip", tmp_path_factory.getbasetemp())
    summary = finetune(pictures, tmp_path / "net", backbone=folder, epochs=2, engine="local")
    assert summary["history"][-1]["training_loss"] < 1.2 * summary["history"][0]["training_loss"]
    run = train(pictures, tmp_path / "run", overrides={"features.backbone": str(tmp_path / "net")})
    assert run.evaluate(pictures.parent / "test.csv").metrics["auroc"] > 0.55
