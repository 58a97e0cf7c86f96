"""Which images are copies of each other: the same file, or the same picture saved another way."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from labelfleet.orchestrator.data.dataset import Dataset
from labelfleet.orchestrator.features.images import likeness
from labelfleet.orchestrator.features.images.neighbours import nearest
from labelfleet.orchestrator.features.images.scan import check_images
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.workers.vision.signature import PLAIN, WAVES

NEIGHBOURS = 8
SEARCHED_WAVES = 27
# Pictures this near are copies, however many such there are, and in any orientation.
SAME_DISTANCE = 0.03
# An edited copy is within a distance, and within a share of the distance to the picture's
# neighbours, so that where all pictures are alike, as X-rays are, it must be nearer still.
EDITED_DISTANCE, EDITED_SHARE = 0.28, 0.28
# On a plain ground only the outline is seen, which different products have in common.
PLAIN_DISTANCE, PLAIN_SHARE = 0.1, 0.16
# A group of more images than both of these is a family of similar pictures, and is not joined.
LARGEST_GROUP, LARGEST_SHARE = 12, 0.05
PAIRS_AT_ONCE = 512
EXAMPLES = 10


def copy_groups(files: Sequence[Dataset]) -> np.ndarray:
    """For the consecutive rows of scanned `files`, numbers that are equal for copies."""
    digests = np.array([digest for file in files for digest in file.digests or ()], "S32")
    parts = [file.signatures for file in files if file.signatures is not None]
    _, first, inverse = np.unique(digests, return_index=True, return_inverse=True)
    return near_copies((np.concatenate(parts) if len(parts) > 1 else parts[0])[first])[inverse]


def describe_near_copies(data: Dataset, workspace: Workspace) -> dict[str, Any]:
    """For `inspect`: the files that are near copies of an earlier row's, without exact ones."""
    checked = check_images(data.images or [], workspace)
    rows = np.unique(np.array(checked.digests, "S32"), return_index=True)[1]
    groups = near_copies(checked.signatures[rows])
    sizes = np.bincount(groups)
    shown = [np.sort(rows[groups == one]) for one in np.flatnonzero(sizes > 1)[:EXAMPLES]]
    return {
        "near_copies": len(rows) - len(sizes),
        "near_copy_examples": [[data.ids[row] for row in own[:EXAMPLES]] for own in shown],
    }


def near_copies(signatures: np.ndarray) -> np.ndarray:
    """(images,) group numbers, for distinct files."""
    size, rows = len(signatures), np.flatnonzero(signatures[:, WAVES].any(1))
    if len(rows) < 2:
        return np.arange(size)
    own = signatures if len(rows) == size else signatures[rows]
    # Where one frequency is too weak to tell a picture's orientation, the other does.
    found = (_same(own, 1), _same(own, 3), _edited(own))
    links = [_in_small_groups(rows[pairs], size) for pairs in found]
    return _components(_in_small_groups(np.hstack(links), size), size)


def _same(signatures: np.ndarray, frequency: int) -> np.ndarray:
    """(2, links) pairs that were at most resized, re-encoded, mirrored or turned."""
    signatures = likeness.in_one_orientation(signatures, frequency)
    others, cosines = nearest(_keys(signatures), NEIGHBOURS, trees=2)
    rows, ranks = np.nonzero(cosines > 1 - SAME_DISTANCE**2)
    pairs = np.stack([rows, others[rows, ranks]])
    pairs = pairs[:, _compare(likeness.distance, signatures, pairs) < SAME_DISTANCE]
    return pairs[:, _compare(likeness.same_colours, signatures, pairs)]


def _edited(signatures: np.ndarray) -> np.ndarray:
    """(2, links) pairs that may also have been cropped or brightened."""
    others, _ = nearest(_keys(signatures), NEIGHBOURS, trees=8)
    distances = np.full(others.shape, np.inf, np.float32)
    for rank in range(others.shape[1]):
        # Aligning takes most of the time, and serves nothing if the first two are far away.
        rows = np.flatnonzero((rank < 2) | (distances.min(1) < EDITED_DISTANCE))
        pairs = np.stack([rows, others[rows, rank]])
        distances[rows, rank] = _compare(likeness.aligned_distance, signatures, pairs)
    crowd = np.sort(distances, axis=1)[:, -2:][:, 0]
    rows, ranks = np.nonzero(distances < np.minimum(EDITED_DISTANCE, EDITED_SHARE * crowd)[:, None])
    pairs, found = np.stack([rows, others[rows, ranks]]), distances[rows, ranks]
    nearer_crowd, plain = crowd[pairs].min(0), signatures[pairs, PLAIN].all(0)
    limit = np.where(
        plain, np.minimum(PLAIN_DISTANCE, PLAIN_SHARE * nearer_crowd), EDITED_SHARE * nearer_crowd
    )
    return pairs[:, (found < limit) & _compare(likeness.same_colours, signatures, pairs)]


def _keys(signatures: np.ndarray) -> np.ndarray:
    weights = likeness.FILTER[:SEARCHED_WAVES].astype(np.float16)
    return signatures[:, :SEARCHED_WAVES] * weights


def _compare(
    measure: Callable[[np.ndarray, np.ndarray], np.ndarray],
    signatures: np.ndarray,
    pairs: np.ndarray,
) -> np.ndarray:
    parts = np.array_split(pairs, pairs.shape[1] // PAIRS_AT_ONCE + 1, axis=1)
    return np.concatenate([measure(*signatures[part]) for part in parts])


def _components(links: np.ndarray, size: int) -> np.ndarray:
    graph = sparse.coo_array((np.ones(links.shape[1], bool), tuple(links)), shape=(size, size))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)


def _in_small_groups(links: np.ndarray, size: int) -> np.ndarray:
    groups = _components(links, size)
    small = np.bincount(groups) <= max(LARGEST_GROUP, LARGEST_SHARE * size)
    return links[:, small[groups[links[0]]]]
