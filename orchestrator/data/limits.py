"""Sizes past which a data file is refused."""

from labelfleet.workers.errors import UserError

MAX_LABELS = 5_000_000
MAX_CLASSES = 50_000  # of one multi-class target
MAX_FEATURES = 50_000_000  # columns of a sparse file
MAX_DENSE_CELLS = 2_000_000_000  # of a sparse file that has to be read as a dense table


def check_limit(what: str, count: int, limit: int, fix: str) -> None:
    if count > limit:
        raise UserError(f"{count:,} {what} is more than the limit of {limit:,}. {fix}")
