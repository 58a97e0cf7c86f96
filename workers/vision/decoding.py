"""Image bytes to RGB pictures. Training, prediction and the input check all use this decoder."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

# Part of the feature cache's key: raise it when a released decoder's pixels change.
DECODER_VERSION = 1

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif", ".dcm", ".dicom"}
)
MAX_PIXELS = 175_000_000  # just under the size at which Pillow itself refuses

_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF")
_DEEP_GREY = ("I", "I;16", "I;16L", "I;16B", "I;16N", "F")


def decode(data: bytes, longest_side: int) -> Image.Image:
    """An upright RGB picture; `OSError` or `ValueError`, with the reason, if there is none.

    A large JPEG is decoded at reduced size, but never with its longest side below `longest_side`.
    A file of several frames gives its first.
    """
    if not data:
        raise ValueError("the file is empty")
    try:
        if data[128:132] == b"DICM":
            return _decode_dicom(data)
        return _decode_picture(data, longest_side)
    except UnidentifiedImageError:
        raise ValueError("not a JPEG, PNG, TIFF, WebP, BMP, GIF or DICOM image") from None
    except Image.DecompressionBombError:
        raise ValueError(f"more than the limit of {MAX_PIXELS:,} pixels; scale it down") from None
    except (OSError, ValueError, MemoryError):
        raise
    except Exception as error:  # the parsers raise many types on damaged files
        raise ValueError(f"cannot be decoded: {error}") from error


def _decode_picture(data: bytes, longest_side: int) -> Image.Image:
    image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
    _check_size(*image.size)
    scale = min(1.0, longest_side / max(image.size))
    image.draft("RGB", (max(1, int(image.width * scale)), max(1, int(image.height * scale))))
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode in _DEEP_GREY:
        return _stretched(np.asarray(image))
    if image.has_transparency_data:
        # What lies under a transparent pixel is arbitrary; viewers show white.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _decode_dicom(data: bytes) -> Image.Image:
    try:
        import pydicom
        from pydicom import pixels
    except ImportError:
        raise ValueError("DICOM needs an extra: pip install 'labelfleet[dicom]'") from None

    header = pydicom.dcmread(io.BytesIO(data))
    if "Rows" not in header:
        raise ValueError("this DICOM file holds no image")
    _check_size(header.Columns, header.Rows)
    values = pixels.pixel_array(header, index=0)
    if header.PhotometricInterpretation == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, header)[..., :3]
        return _stretched(values, (0, np.iinfo(values.dtype).max))
    if values.ndim == 3:
        return _stretched(values, (0, 2**header.BitsStored - 1))

    values = pixels.apply_modality_lut(values, header)
    window = None
    if header.get("WindowCenter") is not None and header.get("WindowWidth"):
        centre, width = (float(np.ravel(v)[0]) for v in (header.WindowCenter, header.WindowWidth))
        window = (centre - width / 2, centre + width / 2 - 1)  # the standard's linear function
    if header.get("VOILUTSequence"):
        values, window = pixels.apply_voi_lut(values.astype(np.int32), header), None
    elif window and header.get("VOILUTFunction") == "SIGMOID":
        values, window = np.tanh(2 * (values - centre) / width), (-1, 1)
    elif window and header.get("VOILUTFunction") == "LINEAR_EXACT":
        window = (centre - width / 2, centre + width / 2)
    picture = _stretched(values, window)
    inverted = header.PhotometricInterpretation == "MONOCHROME1"
    return ImageOps.invert(picture) if inverted else picture


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(
            f"{width} x {height} is more than the limit of {MAX_PIXELS:,} pixels; scale it down"
        )


def _stretched(values: np.ndarray, window: tuple[float, float] | None = None) -> Image.Image:
    """Maps `window` to 0..255. By default it is the image's own range, as 12 bits often fill 16."""
    values = values.astype(np.float32)
    if window is None:
        finite = values[np.isfinite(values)]
        window = (finite.min(), finite.max()) if finite.size else (0, 1)
    low, high = window
    values -= low
    values *= 255 / (high - low) if high > low else 255
    levels = np.nan_to_num(values, copy=False).clip(0, 255).round().astype(np.uint8)
    return Image.fromarray(levels).convert("RGB")
