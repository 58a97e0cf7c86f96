"""Short codes by which a run knows resized or re-encoded copies of the images that it trained on.

A signature is a coarse picture, so it is not stored. Its code is a 48-bit checksum of which side of
many fixed planes it lies on, and says nothing of any one side. A copy can fall on the other side
only of planes that it nearly touches, so those are tried both ways.
"""

import hashlib

import numpy as np

from labelfleet.orchestrator.features.images.likeness import FILTER
from labelfleet.orchestrator.features.images.neighbours import unit
from labelfleet.workers.vision.signature import PLAIN, TINTS, WAVES

# Products on a plain ground share their outlines, so it takes more planes to tell them apart.
PLANES, PLANES_OF_A_SCENE = 384, 192
TRIED_BOTH_WAYS = 10
TINT_WEIGHT = 0.012  # enough to part the colours of one product, and little beside compression
ROWS_AT_ONCE = 1024
# From a hash rather than a random generator, whose stream may change between versions of NumPy.
_NORMALS = np.frombuffer(hashlib.shake_128(b"planes").digest(TINTS.stop * PLANES), np.int8) + 0.5
_TERMS = np.frombuffer(hashlib.shake_128(b"terms").digest(8 * PLANES), "<u8") >> 16


def image_codes(signatures: np.ndarray) -> np.ndarray:
    """The sorted codes of the images that are not blank."""
    codes = []
    for block in _blocks(signatures[signatures[:, WAVES].any(1)]):
        heights = _heights(block)
        fine, coarse = _checksum(heights), _checksum(heights[:, :PLANES_OF_A_SCENE])
        codes.append(np.where(block[:, PLAIN], fine, coarse))
    return np.unique(np.concatenate(codes))


def has_code(signatures: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """(images,) True where an image is a near copy of one that has one of the sorted `codes`."""
    found = [
        _matches(heights, codes) | _matches(heights[:, :PLANES_OF_A_SCENE], codes)
        for heights in map(_heights, _blocks(signatures))
    ]
    return np.asarray(np.concatenate(found) & signatures[:, WAVES].any(1))


def _matches(heights: np.ndarray, codes: np.ndarray) -> np.ndarray:
    tried = _checksum(heights)[:, None]
    nearest = np.argpartition(np.abs(heights), TRIED_BOTH_WAYS, axis=1)[:, :TRIED_BOTH_WAYS]
    for terms in _TERMS[nearest].T:
        tried = np.hstack([tried, tried ^ terms[:, None]])
    # A table of the codes' last bits spares nearly all the searches.
    occurs, last = np.zeros(2**22, bool), np.uint64(2**22 - 1)
    occurs[codes & last] = True
    rows, places = np.nonzero(occurs[tried & last])
    wanted = tried[rows, places]
    stored = codes[np.searchsorted(codes, wanted).clip(max=len(codes) - 1)]
    return np.bincount(rows[stored == wanted], minlength=len(heights)) > 0


def _blocks(signatures: np.ndarray) -> list[np.ndarray]:
    return np.array_split(signatures, len(signatures) // ROWS_AT_ONCE + 1)


def _heights(signatures: np.ndarray) -> np.ndarray:
    """(images, planes)"""
    points = np.hstack([unit(signatures[:, WAVES] * FILTER), TINT_WEIGHT * signatures[:, TINTS]])
    return np.asarray(points @ _NORMALS.reshape(-1, PLANES))


def _checksum(heights: np.ndarray) -> np.ndarray:
    return np.asarray(np.bitwise_xor.reduce(_TERMS[: heights.shape[1]] * (heights > 0), axis=1))
