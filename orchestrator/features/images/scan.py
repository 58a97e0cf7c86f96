"""Which images can be read, and the digest and signature of each, before any expensive work."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data.dataset import Dataset
from labelfleet.orchestrator.engines import progress
from labelfleet.orchestrator.features.images.stamps import ScanMemo
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.workers.errors import UserError
from labelfleet.workers.vision.decoding import decode, may_be_deep
from labelfleet.workers.vision.signature import LONGEST_SIDE, SIGNATURE_BYTES, signature, thumbnail

log = logging.getLogger(__name__)

SCAN_VERSION = 2  # raise it when what a scan finds in the same file changes
FOUND = np.dtype([("digest", "S32"), ("signature", np.int8, SIGNATURE_BYTES)])
FEWEST_IN_A_TASK, MOST_IN_A_TASK = 8, 512
OBJECTS_AT_ONCE = 32
NO_SUCH_FILE = "no such file"


@dataclass(frozen=True)
class CheckedImages:
    digests: list[str]  # empty for a bad image
    signatures: np.ndarray  # (rows, SIGNATURE_BYTES) int8, by which near copies are found
    problems: dict[int, str]  # by row


def content_digest(data: bytes) -> str:
    """Hexadecimal; in capitals for deep images, whose features were once cached from wrong pixels.

    Compare in lower case with digests that a run or a backbone has stored.
    """
    digest = hashlib.sha256(data).hexdigest()[:32]
    return digest.upper() if may_be_deep(data) else digest


def reading_threads(paths: Sequence[str]) -> int:
    return OBJECTS_AT_ONCE if storage.is_uri(paths[0]) else 1


def check_images(paths: Sequence[str], workspace: Workspace) -> CheckedImages:
    """Tasks read and decode every image, but for those that the cache knows to be unchanged."""
    memo, problems = ScanMemo(paths, FOUND, SCAN_VERSION, workspace.cache), dict[int, str]()
    found, new = memo.records["found"], np.flatnonzero(~memo.known)
    if len(new):
        engine, files = workspace.engine(), [paths[row] for row in new.tolist()]
        size = min(max(len(new) // (4 * engine.slots(False)), FEWEST_IN_A_TASK), MOST_IN_A_TASK)
        starts = range(0, len(new), size)
        calls = ((files[start : start + size],) for start in starts)
        results = engine.map_files(files, scan_images, calls, len(starts))
        with progress.track("Checking images", len(new)) as advance:
            for start, (own, reasons) in zip(starts, results, strict=True):
                found[new[start : start + size]] = own
                problems |= {int(new[start + place]): why for place, why in reasons.items()}
                advance(len(own))
        # A node may lack a file that the driver has, and that is no reason to skip the image.
        for row in [row for row, why in problems.items() if why == NO_SUCH_FILE]:
            if storage.is_file(paths[row]):
                raise UserError(
                    f"A node cannot reach {paths[row]}, though it reaches other images."
                )
        memo.save(new[found["digest"][new] != b""])
    digests = [digest.decode() for digest in found["digest"]]
    return CheckedImages(digests, found["signature"].copy(), problems)


def usable_rows(data: Dataset, workspace: Workspace, skip: bool) -> tuple[Dataset, np.ndarray]:
    """The rows that can be used, with digests, and their numbers. Others need `skip`."""
    if data.images is None:
        return data, np.arange(len(data))
    checked = check_images(data.images, workspace)
    lines = [f"  row {row + 1}: {data.images[row]}: {why}" for row, why in checked.problems.items()]
    summary = f"{data.source}: {len(lines)} of {len(data)} images cannot be read."
    if len(lines) == len(data):
        raise UserError("\n".join([f"{summary} Is --images DIR needed?", *lines[:10]]))
    if lines and not skip:
        raise UserError("\n".join([f"{summary} Mend them, or add --skip-bad-images.", *lines]))
    if lines:
        log.warning("%s", "\n".join([f"{summary} They are skipped.", *lines]))
    rows = np.flatnonzero([bool(digest) for digest in checked.digests])
    return replace(data, digests=checked.digests, signatures=checked.signatures).take(rows), rows


def scan_images(paths: Sequence[str], *, device: str) -> tuple[np.ndarray, dict[int, str]]:
    """What was found in each image, and the problems by place."""
    found, problems = np.zeros(len(paths), FOUND), {}
    for place, content in enumerate(storage.in_parallel(_read, paths, reading_threads(paths))):
        try:
            if isinstance(content, str):
                raise ValueError(content)
            small = decode(content, LONGEST_SIDE, thumbnail)
            found[place] = (content_digest(content), signature(small))
        except (OSError, ValueError) as error:
            problems[place] = str(error) or "cannot be decoded"
    return found, problems


def _read(path: str) -> bytes | str:
    """The content, or why there is none."""
    try:
        return storage.read_bytes(path)
    except FileNotFoundError:
        return NO_SUCH_FILE
    except (OSError, ValueError) as error:
        if storage.is_uri(path):  # an outage, which --skip-bad-images must not take for bad images
            raise
        return str(error)
