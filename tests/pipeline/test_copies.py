import io

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from labelfleet.orchestrator.config.loading import load_recipe
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.features.images import neighbours
from labelfleet.orchestrator.features.images.copies import describe_near_copies, near_copies
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.orchestrator.pipeline.problem import read_problem
from labelfleet.workers.vision.decoding import decode
from labelfleet.workers.vision.signature import LONGEST_SIDE, signature, thumbnail
from tests.pipeline.made_up import write_rows


def photo(seed):
    """Clouds of colour with detail at every scale."""
    random = np.random.default_rng(seed)
    layers = (
        Image.fromarray(random.integers(0, 220, (side, side, 3), np.uint8)).resize((192, 128))
        for side in (3, 6, 12, 24)
    )
    return Image.fromarray(np.mean(list(layers), 0).astype(np.uint8))


def x_ray(seed):
    """One anatomy, with small differences between patients."""
    return Image.blend(photo(0), photo(seed + 1), 0.15).convert("L")


def saved(picture, format="JPEG", **options):
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def signatures(files):
    return np.array([signature(decode(data, LONGEST_SIDE, thumbnail)) for data in files])


def turned_by_exif(picture):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(picture.rotate(90, expand=True), exif=exif)


EDITS = {
    "halved": lambda one: saved(one.reduce(2)),
    "stretched": lambda one: saved(one.resize((300, 300))),
    "compressed": lambda one: saved(one, quality=40),
    "WebP": lambda one: saved(one, "WEBP", method=0),
    "grey": lambda one: saved(one.convert("L")),
    "brighter": lambda one: saved(ImageEnhance.Brightness(one).enhance(1.2)),
    "cropped": lambda one: saved(ImageOps.crop(one, 4)),
    "turned by EXIF": turned_by_exif,
    "mirrored": lambda one: saved(ImageOps.mirror(one)),
    "sideways": lambda one: saved(one.rotate(90, expand=True)),
}


@pytest.fixture(scope="module")
def photos():
    return signatures(saved(photo(seed), quality=95) for seed in range(60))


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_copy_joins_its_original_and_nothing_else(photos, edit):
    copies = signatures(EDITS[edit](photo(seed)) for seed in range(8))
    assert near_copies(np.vstack([photos, copies])).tolist() == [*range(60), *range(8)]


def test_more_copies_than_neighbours_are_one_group(photos):
    copies = signatures(saved(photo(3), quality=quality) for quality in range(80, 91))
    assert near_copies(np.vstack([photos, copies])).tolist() == [*range(60), *[3] * 11]


def test_pictures_that_are_all_alike_stay_apart_and_their_copies_are_found():
    files = [saved(x_ray(seed), "BMP") for seed in range(60)]
    files += [saved(x_ray(seed).reduce(2), quality=90) for seed in range(8)]
    assert near_copies(signatures(files)).tolist() == [*range(60), *range(8)]


def test_a_chain_of_small_steps_does_not_swallow_the_rows():
    ends = photo(0), photo(1)
    frames = (saved(Image.blend(*ends, share), "BMP") for share in np.linspace(0, 1, 150))
    assert np.bincount(near_copies(signatures(frames))).max() <= 12


def test_one_outline_in_other_colours_and_blank_pictures_are_no_copies(photos):
    files = [saved(Image.new("RGB", (9, 9), colour)) for colour in ("black", "white", "red")]
    for colour in ("darkred", "darkgreen", "navy"):
        product = Image.new("RGB", (96, 96), "white")
        product.paste(colour, (20, 30, 70, 80))
        files.append(saved(product))
    assert near_copies(np.vstack([photos, signatures(files)])).tolist() == list(range(66))


def test_the_drawings_and_real_products_stay_apart(pictures, real_data):
    for folder in (pictures.with_suffix(""), real_data / "fashion" / "images"):
        files = dict.fromkeys(path.read_bytes() for path in sorted(folder.iterdir())[:1200])
        assert len(set(near_copies(signatures(files)))) == len(files)


def test_the_forest_finds_the_near_rows_that_a_full_search_does(monkeypatch):
    monkeypatch.setattr(neighbours, "LEAF_ROWS", 64)
    random = np.random.default_rng(0)
    keys = random.normal(size=(500, 27))
    keys = neighbours.unit(np.vstack([keys, keys + random.normal(0, 0.1, keys.shape)]))
    found, cosines = neighbours.nearest(keys, 4, trees=8)
    np.testing.assert_array_equal(found[:, 0], np.argsort(-keys @ keys.T)[:, 1])
    np.testing.assert_allclose(cosines, np.take_along_axis(keys @ keys.T, found, 1), atol=1e-5)
    assert all(len(set(row)) == 4 for row in found)


def test_copies_stay_on_one_side_and_are_counted(tmp_path):
    for seed in range(20):
        photo(seed).save(tmp_path / f"{seed}.png")
        photo(seed).reduce(2).save(tmp_path / f"{seed}.jpg")
    names = [*(f"{seed}.png" for seed in range(18)), "0.jpg", "1.jpg", "1.jpg"]
    train = write_rows(tmp_path / "train.csv", [(name, "a;b") for name in names])
    valid = write_rows(
        tmp_path / "valid.csv", [("1.png", "a;b"), ("5.jpg", "a;b"), ("19.jpg", "a")]
    )
    recipe = load_recipe("default", {})
    with Workspace(Resources("local")) as workspace:
        alone = read_problem([train], recipe, DataOptions(), workspace)
        apart = read_problem([train, valid], recipe, DataOptions(), workspace)
        described = describe_near_copies(alone.data, workspace)
    assert alone.rows.groups.tolist() == [*range(18), 0, 1, 1]
    assert set(names) - set(apart.files[0].ids) == {"1.png", "1.jpg", "5.png"}
    assert described["near_copies"] == 2
    assert sorted(described["near_copy_examples"]) == [["0.png", "0.jpg"], ["1.png", "1.jpg"]]
