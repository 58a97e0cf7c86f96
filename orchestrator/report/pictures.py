"""Small copies of images, to embed in a page."""

import base64
import io
from collections.abc import Iterable, Sequence

from labelfleet.orchestrator import storage

THUMBNAIL_SIDE = 160
AT_ONCE = 2  # a large image takes much memory to decode


def thumbnails(paths: Sequence[str] | None, rows: Iterable[int]) -> dict[int, str | None]:
    """A data URI for each of `rows`; none without `paths`."""
    if not paths:
        return {}
    wanted = list(set(rows))
    found = storage.in_parallel(_thumbnail, [paths[row] for row in wanted], AT_ONCE)
    return dict(zip(wanted, found, strict=True))


def _thumbnail(path: str) -> str | None:
    """None if the file has gone, which is no reason to lose a finished model."""
    from labelfleet.workers.vision.decoding import decode

    try:
        picture = decode(storage.read_bytes(path), THUMBNAIL_SIDE)
    except (OSError, ValueError):
        return None
    picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    picture.info.clear()  # a JPEG's comment would be copied
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()
