import io
import os
import shutil
import tempfile
import time

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from labelfleet import ImageFeaturizer, UserError
from labelfleet.orchestrator import storage
from labelfleet.orchestrator.config.loading import load_recipe
from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.features.cache import Cache
from labelfleet.orchestrator.features.images.backbones import Backbones, Images
from labelfleet.orchestrator.features.images.scan import check_images
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.workers.vision.preprocessing import Preprocessing


def featurize(paths, overrides, cache=None, gpu_share=0):
    recipe, engine = load_recipe("default", overrides), LocalEngine(gpu_share, 1)
    with (
        tempfile.TemporaryDirectory() as empty,
        Workspace(Resources(cache=cache or empty)) as space,
    ):
        images = Images(paths, check_images(paths, space).digests)
        backbones = Backbones.load(recipe.features, space.cache)
        [features] = backbones.featurize(images, [recipe.channel_block], engine)
    return features.take(np.arange(len(paths))).astype(np.float32)


def assert_close(found, expected, tolerance=3e-3):
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= tolerance * np.abs(expected).max()


@pytest.fixture
def photos(tmp_path):
    random = np.random.default_rng(0)
    paths = [str(tmp_path / f"{number}.png") for number in range(4)]
    for path, shape in zip(paths, [(48, 80), (64, 64), (80, 48), (48, 80)], strict=True):
        Image.fromarray(random.integers(256, size=(*shape, 3), dtype=np.uint8)).save(path)
    return paths


def torchvision_stages(weights, image):
    with torch.device("meta"):
        model = torchvision.models.vgg16()
    model.load_state_dict(load_file(weights), strict=False, assign=True)
    values = torchvision.transforms.functional.to_tensor(image)
    values = torchvision.transforms.functional.normalize(
        values, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    )
    stages = []
    with torch.no_grad():
        for layer in model.features:
            if isinstance(layer, torch.nn.MaxPool2d):
                stages.append(values.numpy())
            values = layer(values)
    return stages, values.numpy()


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 2e-3), ("bfloat16", 0.1)])
def test_vectors_equal_torchvisions_at_five_depths(photos, vgg_weights, precision, tolerance):
    found = featurize(photos, {"features.weights": vgg_weights, "features.precision": precision})
    for vector, path in zip(found, photos, strict=True):
        stages, _ = torchvision_stages(vgg_weights, Image.open(path))
        assert_close(vector**2, np.concatenate([stage.mean((1, 2)) for stage in stages]), tolerance)


def test_int8_vectors_are_near_torchvisions_at_each_depth(pictures, vgg_weights):
    path = str(pictures.with_suffix("") / "0.png")
    [found] = featurize([path], {"features.weights": vgg_weights, "features.precision": "int8"})
    stages, _ = torchvision_stages(vgg_weights, Image.open(path))
    for vector, stage in zip(np.split(found, [64, 192, 448, 960]), stages, strict=True):
        expected = stage.mean((1, 2))
        assert np.linalg.norm(vector**2 - expected) < 0.05 * np.linalg.norm(expected)


def test_the_papers_maps_equal_torchvisions_on_a_black_square(photos, vgg_weights):
    settings = {"weights": vgg_weights, "size": 96, "fit": "pad", "precision": "float32"}
    [found] = featurize(photos[:1], {"features": settings, "head.kind": "conv"})
    square = Image.new("RGB", (96, 96))
    square.paste(Image.open(photos[0]), (8, 24))
    _, maps = torchvision_stages(vgg_weights, square)
    assert_close(found, maps.reshape(64, 8, 3, 3).max(1).transpose(1, 2, 0))


@pytest.mark.parametrize(
    ("fit", "given", "expected"),
    [
        ("shrink", (192, 128), (192, 128)),
        ("shrink", (4000, 3000), (224, 160)),
        ("shrink", (3000, 5), (224, 32)),
        ("shrink", (1, 1), (32, 32)),
        ("scale", (112, 56), (224, 112)),
        ("pad", (3000, 5), (224, 224)),
    ],
)
def test_pictures_are_shrunk_to_fit_and_enlarged_only_on_request(fit, given, expected):
    file = io.BytesIO()
    Image.new("L", given, 200).save(file, "JPEG")
    pixels = Preprocessing(224, fit, 16, "bicubic", (), ()).pixels(file.getvalue())
    assert pixels.shape == (expected[1], expected[0], 3)


def test_a_shared_cache_gives_what_an_uncached_run_does_whatever_key_changes(
    photos, vgg_weights, tmp_path
):
    other = str(tmp_path / "other.safetensors")
    save_file({name: value.flip(0) for name, value in load_file(vgg_weights).items()}, other)
    base = {"features.weights": vgg_weights, "features.size": 64, "features.precision": "float32"}
    maps = {"head.kind": "conv"}
    changes = [
        {},
        {"features.size": 32},
        {"features.fit": "pad"},
        {"features.size": 96, "features.fit": "scale"},
        {"features.size": 96},
        {"features.precision": "bfloat16"},
        {"features.precision": "int8"},
        {"features.weights": other},
        maps,
        maps | {"pooling.window": 12},
        maps | {"pooling.stride": 16},
    ]
    results = []
    for change in changes:
        results.append(featurize(photos, base | change, tmp_path / "shared"))
        assert (results[-1] == featurize(photos, base | change)).all()
    assert len({result.tobytes() for result in results}) == len(changes)
    assert (featurize(photos, base, tmp_path / "shared") == results[0]).all()


def test_a_later_run_reads_and_computes_only_what_is_new(photos, tiny, tmp_path, monkeypatch):
    time.sleep(0.15)  # a file that has only just been written is not trusted to stay as it is
    first = featurize(photos[:3], tiny, tmp_path / "cache")
    read, real = [], storage.read_bytes
    monkeypatch.setattr(storage, "read_bytes", lambda path: read.append(path) or real(path))
    second = featurize(photos[::-1], tiny, tmp_path / "cache")
    assert {path for path in read if str(path).endswith(".png")} == {photos[3]}
    assert (second[:0:-1] == first).all()
    assert [entry["images"] for entry in Cache(tmp_path / "cache").describe()] == [4]


def test_an_image_replaced_under_its_old_name_size_and_time_is_computed_again(tiny, tmp_path):
    path, other = str(tmp_path / "a.bmp"), str(tmp_path / "b.bmp")
    Image.new("RGB", (40, 40), "red").save(path)
    Image.new("RGB", (40, 40), "blue").save(other)
    time.sleep(0.15)
    featurize([path], tiny, tmp_path / "cache")
    status = os.stat(path)
    shutil.copyfile(other, path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    time.sleep(0.15)
    assert (featurize([path], tiny, tmp_path / "cache") == featurize([other], tiny)).all()


def test_clearing_a_cache_spares_other_files(photos, tiny, tmp_path):
    featurize(photos, tiny, tmp_path)
    (tmp_path / "features" / "mine.npz").write_text("keep")
    assert Cache(tmp_path).clear() > 0
    assert Cache(tmp_path).describe() == []
    assert (tmp_path / "features" / "mine.npz").exists() and all(map(os.path.exists, photos))


@pytest.mark.parametrize(
    "name", ["test_resnet.r160_in1k", "test_vit.r160_in1k", "test_convnext.r160_in1k"]
)
def test_other_timm_backbones_use_their_own_preprocessing(name, photos, tmp_path):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=0).eval()
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    Image.open(photos[0]).resize((160, 160)).save(tmp_path / "square.png")
    settings = {"backbone": name, "weights": str(tmp_path / "weights.pth"), "precision": "float32"}
    found = featurize([str(tmp_path / "square.png"), *photos], {"features": settings})
    config = timm.data.resolve_model_data_config(model) | {"crop_pct": 1.0}
    with torch.no_grad():
        last = model.forward_features(
            timm.data.create_transform(**config)(Image.open(tmp_path / "square.png"))[None]
        )[0]
    if "vit" in name:
        assert_close(found[0], torch.cat([last[0], last[1:].mean(0)]).numpy())
    else:
        tail = found[0, -len(last) :]
        assert_close(tail * np.abs(tail), last.mean((1, 2)).numpy())
    assert featurize(photos, {"features": settings, "head.kind": "conv"}).ndim == 4


def test_weights_of_another_network_are_refused(photos, vgg_weights):
    with pytest.raises(UserError, match="not those of vgg19"):
        featurize(photos, {"features.backbone": "vgg19", "features.weights": vgg_weights})


def test_the_featurizer_is_a_step_of_a_pipeline(photos, vgg_weights):
    pipeline = make_pipeline(ImageFeaturizer(weights=vgg_weights), LogisticRegression(C=1e4))
    assert list(pipeline.fit(photos, [0, 1, 1, 0]).predict(photos[::-1])) == [0, 1, 1, 0]


@pytest.mark.gpu
def test_half_precision_on_a_gpu_is_close_to_float32(photos, vgg_weights):
    settings = {"features.weights": vgg_weights}
    exact = featurize(photos, settings | {"features.precision": "float32"})
    assert_close(featurize(photos, settings, gpu_share=1) ** 2, exact**2, 0.02)


@pytest.mark.gpu
def test_float32_on_a_gpu_is_not_tf32(photos, vgg_weights):
    settings = {"features.weights": vgg_weights, "features.precision": "float32"}
    assert_close(featurize(photos, settings, gpu_share=1), featurize(photos, settings), 1e-3)
    assert not torch.backends.cudnn.allow_tf32
