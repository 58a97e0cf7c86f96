"""The featurizing task: decoded pictures in, float16 features out."""

import hashlib
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from labelfleet.workers.errors import UserError
from labelfleet.workers.runtime import cpu_formats, is_out_of_memory
from labelfleet.workers.vision.backbones import Backbone, build_backbone, is_vgg
from labelfleet.workers.vision.pooling import channels_max_pool
from labelfleet.workers.vision.preprocessing import Preprocessing

# Part of the feature cache's key: raise it when the stored values change.
FEATURE_VERSION = 1
BATCH_PIXELS = {"cpu": 16 * 192 * 128, "cuda": 64 * 224 * 224}
BACKBONES_KEPT = 3


@dataclass(frozen=True)
class Extractor:
    """Everything that shapes an image's features."""

    name: str
    weights_digest: str
    preprocessing: Preprocessing
    precision: str


@dataclass(frozen=True)
class Extracted:
    values: np.ndarray  # float16 (n, width) vectors, or (n, side, side, blocks) maps
    parts: tuple[int, ...] = ()  # widths of the vectors' parts


def extract(
    extractor: Extractor,
    weights: Mapping[str, np.ndarray],
    pictures: Iterable[np.ndarray],
    blocks: Sequence[int],
    compiled: str | None = None,
    *,
    device: str,
) -> list[Extracted]:
    """For each of `blocks`: vectors for 0, or maps with the maximum of every so many channels.

    `compiled` is a folder in which a compiled backbone may be kept.
    """
    pictures = list(pictures)
    backbone = shared_backbone(extractor, weights, device, compiled)
    batch_pixels = backbone.best_batch_pixels or BATCH_PIXELS[device]
    while True:
        try:
            return _extract(extractor, backbone, pictures, blocks, batch_pixels, device)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error) or batch_pixels == 1:
                raise
        # The last attempt is one image at a time.
        batch_pixels = (
            batch_pixels // 2 if batch_pixels > 2 * extractor.preprocessing.size**2 else 1
        )


def _extract(
    extractor: Extractor,
    backbone: Backbone,
    pictures: Iterable[np.ndarray],
    blocks: Sequence[int],
    batch_pixels: int,
    device: str,
) -> list[Extracted]:
    preprocessing = extractor.preprocessing
    mean, std = (
        255 * torch.tensor(values, device=device).view(1, 3, 1, 1)
        for values in (preprocessing.mean, preprocessing.std)
    )
    order: list[int] = []
    vectors: list[Tensor]
    found: list[list[Tensor]] = [[] for _ in blocks]
    with torch.inference_mode():
        for rows, pixels in _batches(pictures, batch_pixels):
            inputs = (torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2) - mean) / std
            if preprocessing.fit == "pad" and all(blocks):
                vectors, maps = [], backbone.maps_on_black(inputs, -mean / std)
            else:
                vectors, maps = backbone(inputs)
            order += rows
            for block, batches in zip(blocks, found, strict=True):
                if block:
                    side = backbone.grid_side(preprocessing.size, inputs, maps)
                    batches.append(_on_grid(maps, block, side).half())
                else:
                    batches.append(torch.cat(vectors, 1).half())
    arrays = [torch.cat(batches).cpu().numpy()[np.argsort(order)] for batches in found]
    if not all(np.isfinite(array).all() for array in arrays):
        raise UserError(
            f"{extractor.name} gave values that are not finite in {extractor.precision}; "
            "check its weights, or set features.precision=float32."
        )
    parts = tuple(vector.shape[1] for vector in vectors)
    return [Extracted(a, () if block else parts) for a, block in zip(arrays, blocks, strict=True)]


def _batches(pictures: Iterable[np.ndarray], pixels: int) -> Iterator[tuple[list[int], np.ndarray]]:
    """Pictures of one shape together, so that none needs padding."""
    waiting: dict[tuple[int, ...], dict[int, np.ndarray]] = {}
    for row, picture in enumerate(pictures):
        alike = waiting.setdefault(picture.shape, {})
        alike[row] = picture
        if len(alike) * picture.shape[0] * picture.shape[1] >= pixels:
            yield list(alike), np.stack(list(waiting.pop(picture.shape).values()))
    for alike in waiting.values():
        yield list(alike), np.stack(list(alike.values()))


def _on_grid(maps: Tensor, block: int, side: int) -> Tensor:
    """Block maxima, channels last, centred among zeros on a square grid."""
    if maps.shape[1] < block:
        raise UserError(f"pooling.window is larger than the backbone's {maps.shape[1]} channels.")
    pooled = channels_max_pool(maps.permute(0, 2, 3, 1), block, block)
    down, across = side - pooled.shape[1], side - pooled.shape[2]
    left, top = across // 2, down // 2
    return functional.pad(pooled, (0, 0, left, across - left, top, down - top))


_built: WeakValueDictionary[tuple[Extractor, str], Backbone] = WeakValueDictionary()
_latest: deque[Backbone] = deque(maxlen=BACKBONES_KEPT)
_building = threading.Lock()


def shared_backbone(
    extractor: Extractor, weights: Mapping[str, np.ndarray], device: str, folder: str | None = None
) -> Backbone:
    """Built once in a process, for as long as it is among the latest or a caller holds it."""
    with _building:
        if (backbone := _built.get((extractor, device))) is None:
            backbone = _built[extractor, device] = _fastest(extractor, weights, device, folder)
            _latest.append(backbone)
        return backbone


def _fastest(
    extractor: Extractor, weights: Mapping[str, np.ndarray], device: str, folder: str | None
) -> Backbone:
    name, precision, size = extractor.name, extractor.precision, extractor.preprocessing.size
    # VGG's own routes beat OpenVINO, and only torch is exact in a format that the CPU lacks.
    if device == "cpu" and not is_vgg(name) and _is_native(precision):
        from labelfleet.workers.vision.compiled import compiled_backbone, openvino

        shapes = extractor.preprocessing.sample_shapes()
        traced = "int8" if precision == "int8" else "float32"
        key = (
            extractor.weights_digest,
            name,
            traced,
            shapes,
            FEATURE_VERSION,
            openvino.__version__,
        )
        file = folder and os.path.join(folder, hashlib.sha256(repr(key).encode()).hexdigest()[:32])
        build = partial(build_backbone, name, weights, traced, device, size)
        if backbone := compiled_backbone(build, shapes, precision, file):
            return backbone
    return build_backbone(name, weights, precision, device, size)


def _is_native(precision: str) -> bool:
    formats = cpu_formats()
    # A CPU with bfloat16 has VNNI too, without which sums of int8 products overflow.
    native = {"float32": True, "bfloat16": formats.bfloat16, "int8": any(formats)}
    return native.get(precision, False)
