"""Image bytes to RGB pictures. Training, prediction and the input check all use this decoder."""

import io
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from labelfleet.workers.vision import dicom
from labelfleet.workers.vision.levels import in_bands, stretched, to_levels, white_level

# Part of the feature cache's key: raise it when the pixels of common files change.
DECODER_VERSION = 1

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif"}
    | {".heic", ".heif", ".hif", ".avif", ".dcm", ".dicom"}
)
MAX_PIXELS = 175_000_000  # just under the size at which Pillow itself refuses
LARGE_PIXELS = 25_000_000  # larger pictures take turns to be decoded

_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "AVIF")
_DEEP_GREY = ("I", "I;16", "I;16L", "I;16B", "I;16N", "F")
_PHOTOMETRIC, _SAMPLE_FORMAT, _NO_DATA = 262, 339, 42113  # TIFF tags


class TooManyPixels(ValueError):
    pass


def decode(
    data: bytes,
    longest_side: int,
    shrink: Callable[[Image.Image], Image.Image] = lambda picture: picture,
    max_pixels: int | None = None,
) -> Image.Image:
    """An upright RGB picture; `OSError` or `ValueError`, with the reason, if there is none.

    A large JPEG is decoded at reduced size, but never with its longest side below `longest_side`.
    A file of several frames gives its first. A large picture keeps its turn until `shrink` returns,
    which bounds the memory of all the threads and processes that decode on a machine.
    """
    if not data:
        raise ValueError("the file is empty")
    limit = max_pixels or MAX_PIXELS
    try:
        if _is_dicom(data):
            header = dicom.read_header(data)
            _check_size(header.Columns, header.Rows, limit)
            with _turn(header.Columns * header.Rows):
                return shrink(dicom.render(header))
        image = _open(data)
        _check_size(*image.size, limit)
        scale = min(1.0, longest_side / max(image.size))
        image.draft("RGB", (max(1, int(image.width * scale)), max(1, int(image.height * scale))))
        with _turn(image.width * image.height):
            image = _with_all_bits(image, data)
            image = to_rgb(image)
            image = shrink(image)  # the one name lets each larger picture go before the turn ends
        return image
    except UnidentifiedImageError:
        raise ValueError(
            "not a JPEG, PNG, TIFF, WebP, BMP, GIF, HEIC, AVIF or DICOM image"
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise TooManyPixels(f"more than the limit of {limit:,} pixels; scale it down") from None
    except (OSError, ValueError, MemoryError):
        raise
    except Exception as error:  # the parsers raise many types on damaged files
        raise ValueError(f"cannot be decoded: {error}") from error


def may_be_deep(data: bytes) -> bool:
    """Whether the file is DICOM, TIFF or a 16-bit PNG."""
    deep_png = data[1:4] == b"PNG" and data[24:25] == b"\x10"
    return deep_png or data[:2] in (b"II", b"MM") or _is_dicom(data)


def to_rgb(image: Image.Image) -> Image.Image:
    """Upright, and on white where it is transparent. `image` itself may be changed."""
    _turn_upright(image)
    if image.mode in _DEEP_GREY:
        return _from_deep_grey(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")

    def on_white(lines: slice) -> Image.Image:
        # What lies under a transparent pixel is arbitrary; viewers show white.
        band = image.crop((0, lines.start, image.width, lines.stop)).convert("RGBA")
        return Image.alpha_composite(Image.new("RGBA", band.size, "white"), band)

    return in_bands(*image.size, on_white)


def _is_dicom(data: bytes) -> bool:
    return data[128:132] == b"DICM"


def _open(data: bytes) -> Image.Image:
    if data[4:8] != b"ftyp":
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    import pillow_heif

    pillow_heif.register_heif_opener()
    return Image.open(io.BytesIO(data), formats=("AVIF", "HEIF"))


def _check_size(width: int, height: int, limit: int) -> None:
    if width * height > limit:
        raise TooManyPixels(
            f"{width} x {height} is more than the limit of {limit:,} pixels; scale it down"
        )


def _turn(pixels: int) -> AbstractContextManager[Any]:
    """One of as many lock files as there are pictures of this size in `MAX_PIXELS`."""
    if pixels <= LARGE_PIXELS:
        return nullcontext()
    from filelock import FileLock

    number = int.from_bytes(os.urandom(2)) % max(1, MAX_PIXELS // pixels)
    name = f"labelfleet-{os.getuid()}-decoding-{number}.lock"
    return FileLock(os.path.join(tempfile.gettempdir(), name))


def _turn_upright(image: Image.Image) -> None:
    image.load()
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except MemoryError:
        raise
    except Exception:
        return  # Pillow turns the picture first, and fails on a faulty tag as it writes them back


def _from_deep_grey(image: Image.Image) -> Image.Image:
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if image.mode == "I" and tags and tags.get(_SAMPLE_FORMAT, (1,)) == (1,):
        values = values.view(np.uint32)  # Pillow takes every 32-bit integer for signed
    padding = values == float(tags[_NO_DATA]) if _NO_DATA in tags else None
    # Pillow inverts WhiteIsZero only up to 8 bits.
    return stretched(values, inverted=tags.get(_PHOTOMETRIC) == 0, padding=padding)


def _with_all_bits(image: Any, data: bytes) -> Image.Image:
    """Pillow keeps the high byte of 16-bit colour, which is nearly black if 12 bits are used."""
    layouts = {_layout(tile) for tile in getattr(image, "tile", ())}
    if image.mode not in ("RGB", "RGBA") or not any(";16" in layout for layout in layouts):
        return image
    if image.format not in ("PNG", "TIFF") or max(top for _, top in image.getextrema()[:3]) >= 64:
        return image
    # Read again with the bytes swapped, the file gives its low bytes.
    low: Any = _open(data)
    low.tile = [_swapped(tile) for tile in low.tile]
    _turn_upright(image)
    _turn_upright(low)
    channels = []
    for number in range(len(image.mode)):
        source = (1, 1, 1, 3)[number] if "LA;16B" in layouts else number
        values = np.asarray(image.getchannel(number)).astype(np.uint16) << 8
        channels.append(values | np.asarray(low.getchannel(source)))
    whites = [white_level(max(one.max() for one in channels[:3]))] * 3
    whites += [white_level(alpha.max()) for alpha in channels[3:]]
    levels = (to_levels(one, (0, white)) for one, white in zip(channels, whites, strict=True))
    return Image.merge(image.mode, [Image.fromarray(one) for one in levels])


def _layout(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _swapped(tile: Any) -> Any:
    layout = _layout(tile)
    little = layout.endswith("L") or (layout.endswith("N") and sys.byteorder == "little")
    other = "RGBA" if layout == "LA;16B" else layout[:-1] + ("B" if little else "L")
    return tile._replace(args=(other, *tile.args[1:]) if isinstance(tile.args, tuple) else other)
