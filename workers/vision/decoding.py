"""Image bytes to RGB pictures. Training, prediction and the input check all use this decoder."""

import io

from PIL import Image, ImageOps

# Part of the feature cache's key: raise it when a released decoder's pixels change.
DECODER_VERSION = 1


def decode(data: bytes, longest_side: int) -> Image.Image:
    """An upright RGB picture; `OSError` or `ValueError`, with the reason, if there is none.

    A large JPEG is decoded at reduced size, but never with its longest side below `longest_side`.
    """
    image = Image.open(io.BytesIO(data))
    scale = min(1.0, longest_side / max(image.size))
    image.draft("RGB", (max(1, int(image.width * scale)), max(1, int(image.height * scale))))
    return ImageOps.exif_transpose(image).convert("RGB")
