import io
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
from PIL import Image

from labelfleet.orchestrator.features.images.scan import content_digest
from labelfleet.workers.vision import decoding, levels
from labelfleet.workers.vision.decoding import decode

RAMP = np.tile(np.arange(0, 256, 17, dtype=np.uint8), (8, 1))
COLOURS = np.dstack([RAMP, RAMP[:, ::-1], RAMP // 2])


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


@pytest.mark.parametrize("format", ["HEIF", "AVIF"])
def test_phone_formats_are_read_upright(format):
    import pillow_heif

    pillow_heif.register_heif_opener()
    picture, exif = Image.fromarray(RAMP).resize((128, 64)), Image.Exif()
    exif[0x0112] = 6
    data = saved(picture.convert("RGB"), format, exif=exif.tobytes(), quality=95)
    np.testing.assert_allclose(pixels(data)[..., 0], np.rot90(picture, -1), atol=6)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "faulty", [(0x011A, 2, 3, b"72"), (0x0131, 11, 1, b"\0\0\x80?"), (0x8769, 2, 2, b"x")]
)
def test_a_mistyped_exif_tag_does_not_stop_the_rotation(format, faulty):
    entries = [struct.pack("<HHI4s", *one) for one in ((0x0112, 3, 1, b"\6"), faulty)]
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + b"".join(entries) + bytes(4)
    data = saved(Image.fromarray(RAMP), format, exif=exif)
    np.testing.assert_allclose(pixels(data)[..., 0], np.rot90(RAMP, -1), atol=12)


def tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def deep_png(values):
    height, width, channels = values.shape
    header = struct.pack(">IIBB3x", width, height, 16, {2: 4, 3: 2, 4: 6}[channels])
    lines = zlib.compress(b"".join(b"\0" + line.astype(">u2").tobytes() for line in values))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(f">I{len(chunk)}sI", len(chunk) - 4, chunk, zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + lines, b"IEND")
    )


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_colour_in_16_bits_has_its_brightness_however_many_are_used(bits):
    values = (COLOURS / 255 * (2**bits - 1)).round().astype(np.uint16)
    opaque = [np.full(RAMP.shape, top, np.uint16) for top in (2**bits - 1, 2**16 - 1)]
    for data in (
        deep_png(values),
        *(deep_png(np.dstack([values, alpha])) for alpha in opaque),
        tiff(values, byteorder="<"),
        tiff(values, byteorder=">"),
        tiff(values, compression="zlib"),
        tiff(np.rot90(values), extratags=[(0x0112, 3, 1, 6)]),
        dicom(values, "RGB")[0],
    ):
        np.testing.assert_array_equal(pixels(data), COLOURS)
    grey = deep_png(np.dstack([values[..., 0], opaque[1]]))
    np.testing.assert_array_equal(pixels(grey), np.dstack([RAMP] * 3))


@pytest.mark.parametrize("kind", ["u1", "<u2", ">u2", "f4"])
def test_a_tiff_whose_white_is_zero_is_no_negative(kind):
    data = tiff((255 - RAMP).astype(kind), photometric="miniswhite", byteorder=kind[:-2] or None)
    np.testing.assert_array_equal(pixels(data)[..., 0], RAMP)


def test_unsigned_32_bits_and_missing_data_in_a_tiff():
    np.testing.assert_array_equal(pixels(tiff(RAMP.astype("u4") * 2**24))[..., 0], RAMP)
    values = np.vstack([RAMP, np.full_like(RAMP, -9999, "f4")])
    data = tiff(values, extratags=[(42113, "s", 0, "-9999")])
    np.testing.assert_array_equal(pixels(data)[..., 0], np.vstack([RAMP, 0 * RAMP]))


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


def item(**fields):
    found = pytest.importorskip("pydicom").Dataset()
    for name, value in fields.items():
        found.add_new(name, "OW", value) if name == "LUTData" else setattr(found, name, value)
    return [found]


@pytest.mark.parametrize("sequence", ["VOILUTSequence", "ModalityLUTSequence"])
@pytest.mark.parametrize(("bits", "kind"), [(8, "u2"), (8, "u1"), (12, "u2")])
def test_a_dicom_table_with_more_than_256_entries(sequence, bits, kind):
    table = np.sqrt(np.arange(4081) / 4080) * (2**bits - 1)
    entries = np.append(table, table[-1]).round().astype(kind).tobytes()
    fields = {sequence: item(LUTDescriptor=[4082, 100, bits], LUTData=entries)}
    data, _ = dicom(RAMP.astype(np.uint16) * 16 + 100, "MONOCHROME2", **fields)
    np.testing.assert_allclose(pixels(data)[..., 0], 255 * np.sqrt(RAMP / 255), atol=0.6)


@pytest.mark.parametrize(
    ("bits", "kind", "scale"), [(8, "u1", 1), (8, "u2", 1), (16, "u2", 1), (16, "u2", 257)]
)
def test_a_dicom_palette_has_its_colours_however_it_is_stored(bits, kind, scale):
    fields, places = {}, np.tile(np.arange(16, dtype=np.uint16) * 32, (8, 1))
    for name, entries in zip(("Red", "Green", "Blue"), COLOURS[0].T, strict=True):
        table = entries.repeat(32).astype(kind) * scale
        fields[f"{name}PaletteColorLookupTableDescriptor"] = [512, 0, bits]
        fields[f"{name}PaletteColorLookupTableData"] = table.tobytes()
    np.testing.assert_array_equal(pixels(dicom(places, "PALETTE COLOR", **fields)[0]), COLOURS)


@pytest.mark.parametrize("where", ["Shared", "PerFrame"])
def test_an_enhanced_dicom_keeps_its_rescale_and_window(where):
    values = RAMP.astype(np.uint16) * 8
    rescale = {"RescaleSlope": 2, "RescaleIntercept": -1000}
    window = {"WindowCenter": 40, "WindowWidth": 900}
    groups = item(
        PixelValueTransformationSequence=item(**rescale), FrameVOILUTSequence=item(**window)
    )
    fields = {f"{where}FunctionalGroupsSequence": groups}
    data, _ = dicom(np.stack([values, 0 * values]), "MONOCHROME2", **fields)
    expected = ((2.0 * values - 1000 - 39.5) / 899 + 0.5).clip(0, 1) * 255
    np.testing.assert_allclose(pixels(data)[..., 0], expected, atol=0.6)


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize(
    ("padding", "fields"),
    [
        (-30000, {"PixelPaddingValue": -30000}),
        (30000, {"PixelPaddingValue": 30000}),
        (-2500, {"PixelPaddingValue": -2000, "PixelPaddingRangeLimit": -3000}),
    ],
)
def test_dicom_padding_is_black_and_takes_no_range(photometric, padding, fields):
    values = np.vstack([RAMP.astype(np.int16) * 4, np.full_like(RAMP, padding, np.int16)])
    shown = 255 - RAMP if photometric == "MONOCHROME1" else RAMP
    data, _ = dicom(values, photometric, RescaleSlope=1, RescaleIntercept=-1024, **fields)
    np.testing.assert_array_equal(pixels(data)[..., 0], np.vstack([shown, 0 * RAMP]))


def test_features_cached_from_the_wrong_pixels_are_out_of_reach():
    for data in (tiff(RAMP), deep_png(COLOURS), dicom(RAMP, "MONOCHROME2")[0]):
        assert content_digest(data).isupper()
    assert content_digest(saved(Image.fromarray(RAMP), "PNG")).islower()


def test_bands_change_no_pixel(monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (23, 9, 4), np.uint8)
    files = [saved(Image.fromarray(noise), "PNG"), tiff(noise[..., 0].astype("u2"))]
    whole = [pixels(data) for data in files]
    monkeypatch.setattr(levels, "BAND_PIXELS", 40)
    np.testing.assert_array_equal([pixels(data) for data in files], whole)


def test_the_largest_pictures_are_decoded_one_at_a_time(monkeypatch, tmp_path):
    monkeypatch.setattr(decoding, "LARGE_PIXELS", 10)
    monkeypatch.setattr(decoding, "MAX_PIXELS", RAMP.size)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    data, pair = saved(Image.fromarray(RAMP), "PNG"), threading.Barrier(2)

    def meets_another(picture):
        try:
            pair.wait(0.2)
        except threading.BrokenBarrierError:
            return False
        return True

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: decode(data, 8, meets_another), range(2))) == [False] * 2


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
