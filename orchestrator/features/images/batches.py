"""Batches of image files, which tasks read and decode."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data.dataset import Images
from labelfleet.orchestrator.engines import progress
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.features.images.scan import content_digest, reading_threads
from labelfleet.orchestrator.features.images.stamps import file_stamps
from labelfleet.workers.errors import UserError
from labelfleet.workers.features import Features
from labelfleet.workers.vision.preprocessing import Preprocessing

MOST_SENT_BYTES = 2**27
DECODING_THREADS = {"cpu": 1, "cuda": 8}


@dataclass(frozen=True)
class ImageBatch:
    paths: list[str]
    digests: list[str]
    preprocessing: Preprocessing
    contents: list[bytes] | None = None  # sent along where only the driver can read the files

    def read(self, index: int) -> bytes:
        if self.contents is not None:
            return self.contents[index]
        path = self.paths[index]
        try:
            content = storage.read_bytes(path)
        except FileNotFoundError:
            content = b""
        if content_digest(content) != self.digests[index]:
            raise UserError(
                f"{path} changed during the run, or a node that joined cannot reach it. "
                "Run the command again."
            )
        return content

    def read_all(self) -> Iterator[bytes]:
        return storage.in_parallel(self.read, range(len(self.paths)), reading_threads(self.paths))

    def with_contents(self) -> "ImageBatch":
        return replace(self, contents=list(self.read_all()))


def into_batches(
    images: Images, preprocessing: Preprocessing, size: int, sent: bool = False
) -> list[ImageBatch]:
    """Of at most `size` images. Batches whose contents will be `sent` are bounded in bytes too."""
    starts, held = [0], 0
    sizes = [stamp.size for stamp in file_stamps(images.paths)] if sent else [0] * len(images.paths)
    for row, more in enumerate(sizes):
        if row - starts[-1] == size or held >= MOST_SENT_BYTES:
            starts.append(row)
            held = 0
        held += more
    spans = map(slice, starts, [*starts[1:], None])
    return [ImageBatch(images.paths[span], images.digests[span], preprocessing) for span in spans]


def decode_batch(batch: ImageBatch, *, device: str) -> tuple[list[str], np.ndarray]:
    """The digests, and (n,) objects that are each (height, width, 3) uint8."""
    pixels = storage.in_parallel(
        batch.preprocessing.pixels, batch.read_all(), DECODING_THREADS[device]
    )
    return batch.digests, np.fromiter(pixels, object, len(batch.paths))


def decode_pictures(batch: ImageBatch, *, device: str) -> np.ndarray:
    return decode_batch(batch, device=device)[1]


def decode_images(
    images: Images, preprocessing: Preprocessing, size: int, engine: Engine
) -> Features:
    """The pictures themselves, in shards of `size` that stay on the nodes."""
    batches = into_batches(images, preprocessing, size)
    sizes, shards = tuple(len(batch.paths) for batch in batches), list[Any]()
    calls = ((batch,) for batch in batches)
    with progress.track("Decoding", len(images.paths)) as advance:
        for shard in engine.map_files(images.paths, decode_pictures, calls, len(sizes), keep=True):
            advance(sizes[len(shards)])
            shards.append(shard)
    return Features(shards, sizes, (), engine.fetch)
