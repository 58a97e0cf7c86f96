"""Batches, augmentation, the network and the workers, each against a reference."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from labelfleet.orchestrator.config.recipe import ImageFeatures
from labelfleet.orchestrator.engines.capacity import Amount, Capacity
from labelfleet.orchestrator.engines.train import plan_workers
from labelfleet.orchestrator.features.images.weights import load_pretrained
from labelfleet.workers.errors import UserError
from labelfleet.workers.finetuning.network import Network
from labelfleet.workers.finetuning.pictures import augmented, common_shape, resized
from labelfleet.workers.vision.extraction import Extractor, extract

quick = settings(max_examples=40, derandomize=True, deadline=None)


def test_a_batch_takes_its_usual_shape():
    pictures = [np.zeros((*shape, 3), np.uint8) for shape in [(64, 32), (32, 48), (32, 48)]]
    assert {resized(one, common_shape(pictures)).shape for one in pictures} == {(32, 48, 3)}


@quick
@given(st.integers(32, 70), st.integers(32, 70), st.integers(0, 1000))
def test_a_shift_is_scipys_and_only_flip_mirrors(height, width, seed):
    random = np.random.default_rng(seed)
    picture, chance = random.integers(0, 256, (height, width, 3), np.uint8), random.random(3)
    steps = np.rint((2 * chance[:2] - 1) * (height, width) / 12)
    shifted = ndimage.shift(picture, (*steps, 0), order=0, mode="nearest")
    np.testing.assert_array_equal(augmented(picture, "none", chance), picture)
    np.testing.assert_array_equal(augmented(picture, "shift", chance), shifted)
    mirrored = np.fliplr(shifted) if chance[2] < 0.5 else shifted
    np.testing.assert_array_equal(augmented(picture, "flip", chance), mirrored)


def png(height, width):
    pixels = np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


@pytest.mark.parametrize(
    "name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet", "vgg16"]
)
def test_the_network_learns_the_vectors_that_train_reads(name, random_weights, vgg_weights):
    file = vgg_weights if name == "vgg16" else random_weights(name)
    start = load_pretrained(name, ImageFeatures(weights=file, size=48))
    images = [png(48, 32), png(32, 48), png(47, 32)]
    extractor = Extractor(start.name, start.digest, start.preprocessing, "float32")
    expected = extract(
        extractor, start.weights, map(start.preprocessing.pixels, images), [0], device="cpu"
    )[0].values

    network = Network(start.name, start.weights, start.preprocessing, "all", outputs=2)
    vectors = network.vectors(list(map(start.preprocessing.pixels, images)))
    np.testing.assert_allclose(vectors.detach(), expected, atol=0.04, rtol=0.01)
    # Data-parallel training would wait for ever for a gradient that never comes.
    network.head(vectors).sum().backward()
    assert all(torch.isfinite(weight.grad).all() for weight in network.learning().values())


@pytest.mark.parametrize(
    ("capacity", "workers", "on_gpus", "expected"),
    [
        (Capacity((Amount(8),)), None, False, (1, Amount(8))),
        (Capacity((Amount(8),)), 3, False, (3, Amount(2))),
        (Capacity((Amount(0), Amount(8), Amount(8))), None, False, (2, Amount(8))),
        (Capacity((Amount(64), Amount(12, 4))), None, True, (4, Amount(3, 1))),
        (Capacity((Amount(0),), Amount(8, 1)), 3, True, (3, Amount(4, 1))),
    ],
)
def test_the_workers_fit_the_cluster(capacity, workers, on_gpus, expected):
    assert plan_workers(capacity, workers, on_gpus) == expected


def test_workers_without_room_are_refused():
    with pytest.raises(UserError, match="--workers 3"):
        plan_workers(Capacity((Amount(2),)), 3, on_gpus=False)
