"""Sizes past which a data file is refused."""

import functools

import psutil

from labelfleet.workers.errors import UserError

MAX_LABELS = 5_000_000
MAX_CLASSES = 50_000  # of one multi-class target
MAX_FEATURES = 50_000_000  # columns of a sparse file
MAX_DENSE_CELLS = 2_000_000_000  # of a sparse file that has to be read as a dense table
MAX_EXPANSION = 250  # of a compressed file, once it has given LARGE_EXPANSION bytes
LARGE_EXPANSION = 2**29


def check_limit(what: str, count: int, limit: int, fix: str) -> None:
    if count > limit:
        raise UserError(f"{count:,} {what} is more than the limit of {limit:,}. {fix}")


@functools.cache
def memory_limit() -> int:
    """The bytes that reading may take; training needs the rest."""
    return int(psutil.virtual_memory().total) // 2


def check_memory(needed: int) -> None:
    if needed > (limit := memory_limit()):
        raise UserError(
            f"reading it needs more than the limit of {limit / 1e9:.1f} GB, half of this "
            "machine's memory. Use fewer rows, or Parquet, whose features stay on disk."
        )


def check_expansion(stored: int, expanded: int) -> None:
    if expanded > max(LARGE_EXPANSION, MAX_EXPANSION * stored):
        raise UserError(
            f"its {stored:,} bytes expand past the limit of {MAX_EXPANSION} times their size. "
            "If it really is data, decompress it first."
        )
