import io

import numpy as np
import pytest
from PIL import Image

from labelfleet.workers.vision import decoding
from labelfleet.workers.vision.decoding import decode

RAMP = np.tile(np.arange(0, 256, 17, dtype=np.uint8), (8, 1))


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def pixels(data):
    image = decode(data, 224)
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        *[("JPEG", mode) for mode in ("RGB", "L", "CMYK")],
        *[("PNG", mode) for mode in ("RGB", "L", "P", "RGBA", "LA")],
        *[("TIFF", mode) for mode in ("RGB", "CMYK", "F", "I")],
        ("WEBP", "RGBA"),
        ("BMP", "P"),
        ("GIF", "P"),
    ],
)
def test_each_kind_gives_the_same_picture(format, mode):
    data = saved(
        Image.fromarray(RAMP).convert(mode), format, quality=100 if format != "TIFF" else None
    )
    np.testing.assert_allclose(pixels(data), np.dstack([RAMP] * 3), atol=3)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("scale", [16, 257])
def test_deep_grey_is_rescaled_and_not_clipped(format, scale):
    data = saved(Image.fromarray(RAMP.astype(np.uint16) * scale), format)
    np.testing.assert_array_equal(pixels(data)[..., 0], RAMP)


def test_transparent_pixels_are_white():
    assert (pixels(saved(Image.new("RGBA", (2, 2), (9, 9, 9, 0)), "PNG")) == 255).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_exif_rotation_is_applied_once(format):
    exif = Image.Exif()
    exif[0x0112] = 6  # turn clockwise to view
    data = saved(Image.fromarray(RAMP), format, exif=exif)
    np.testing.assert_allclose(pixels(data)[..., 0], np.rot90(RAMP, -1), atol=12)


def dicom(values, photometric, **fields):
    pydicom = pytest.importorskip("pydicom")
    header = pydicom.Dataset()
    header.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    header.set_pixel_data(values, photometric, 8 * values.itemsize)
    header.update(fields)
    file = io.BytesIO()
    header.save_as(file, enforce_file_format=True)
    return file.getvalue(), header


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_dicom_window_agrees_with_pydicom(photometric, function):
    values = RAMP.astype(np.uint16) * 8
    fields = {"WindowCenter": [40, 0], "WindowWidth": [900, 10], "VOILUTFunction": function}
    data, header = dicom(values, photometric, RescaleSlope=1, RescaleIntercept=-1000, **fields)
    from pydicom.pixels import apply_modality_lut, apply_windowing

    expected = (apply_windowing(apply_modality_lut(values, header), header) + 1000) / 257
    expected = 255 - expected if photometric == "MONOCHROME1" else expected
    np.testing.assert_allclose(pixels(data)[..., 0], expected, atol=0.6)


def test_colour_dicom_keeps_its_colours():
    colours = np.dstack([RAMP // 2, RAMP // 3, RAMP // 4])
    np.testing.assert_array_equal(pixels(dicom(colours, "RGB")[0]), colours)


def test_damage_gives_a_reason():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64), np.uint8))
    cut = [saved(noise, format)[:900] for format in ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF")]
    for data in [b"", b"<html>", bytes(128) + b"DICM?", *cut]:
        with pytest.raises((OSError, ValueError), match=r"\w"):
            decode(data, 224)


def test_the_pixel_limit_is_named(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 100)
    with pytest.raises(ValueError, match="limit of 100 pixels"):
        decode(saved(Image.fromarray(RAMP), "PNG"), 224)
