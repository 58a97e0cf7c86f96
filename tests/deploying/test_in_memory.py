import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import labelfleet
from labelfleet.workers.vision import extraction


def test_every_form_of_an_image_scores_as_its_file_and_nothing_is_cached(
    image_run, files, tmp_path
):
    forms = [
        str,
        lambda path: path.read_bytes(),
        Image.open,
        lambda path: np.asarray(Image.open(path)),
        lambda path: Image.open(path).convert("RGBA"),
        lambda path: io.BytesIO(path.read_bytes()),
    ]
    scores = image_run.predict_proba([form(f) for form, f in zip(forms * 2, files, strict=True)])
    batch = np.stack([Image.open(path) for path in files])
    found, one = image_run.predict(batch), image_run.predict(batch[0])
    assert not (tmp_path / "cache").exists()
    np.testing.assert_allclose(scores, image_run.predict_proba(files, engine="local"), atol=1e-4)
    assert found.labels == image_run.predict(files, engine="local").labels
    assert (one.ids, one.labels) == (["1"], found.labels[:1])


def test_a_pil_image_is_turned_upright_and_left_as_it_was(image_run, files):
    upright, exif = Image.open(files[0]).crop((0, 0, 80, 50)), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(file := io.BytesIO(), "PNG", exif=exif)
    scores = image_run.predict_proba([upright, sideways := Image.open(file)])
    np.testing.assert_allclose(*scores, atol=1e-4)
    assert sideways.size == (50, 80)


@pytest.mark.parametrize(
    "bad", [b"text", np.zeros((9, 9, 3)), np.zeros((0, 9, 3), np.uint8), None, "absent.png"]
)
def test_a_bad_image_is_named_or_skipped(image_run, files, bad):
    inputs = [files[0].read_bytes(), bad]
    with pytest.raises(labelfleet.UserError, match=r"Image (2|absent\.png) cannot be read"):
        image_run.predict(inputs)
    found = image_run.predict(inputs, top_k=2, skip_bad_images=True)
    assert list(map(len, found.labels)) == [2, 0]


def test_threads_share_one_loaded_model(image_run, files, monkeypatch):
    contents = [path.read_bytes() for path in files]
    expected = image_run.predict_proba(contents)
    monkeypatch.setattr(extraction, "build_backbone", None)
    with ThreadPoolExecutor(4) as pool:
        found = np.vstack(list(pool.map(image_run.predict_proba, contents)))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert pickle.loads(pickle.dumps(image_run)).labels == image_run.labels


def test_rows_score_as_their_file(table_run, table_file, rows):
    expected = table_run.predict_proba(table_file)
    np.testing.assert_allclose(table_run.predict_proba(rows), expected[:9], atol=1e-4)
    as_text = {name.upper(): str(value) for name, value in rows[0].items()}
    for row in (rows[0], as_text, rows[0] | {"unknown": "x"}):
        np.testing.assert_allclose(table_run.predict_proba(row), expected[:1], atol=1e-4)
