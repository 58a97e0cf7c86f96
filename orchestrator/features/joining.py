"""Two kinds of features of the same rows, side by side."""

import itertools

import numpy as np
from scipy import sparse

from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.storage.fingerprint import fingerprint
from labelfleet.workers.errors import UserError
from labelfleet.workers.features import ColumnBlock, Features, Matrix

CONV_WITH_COLUMNS = "head.kind=conv reads only images. Leave out --features, or set another head."


def side_by_side(left: Features, right: Features, engine: Engine) -> Features:
    """In the shards and the storage of `left`: sparse, or else float16 as for images."""
    if len(left.row_shape) > 1:
        raise UserError(CONV_WITH_COLUMNS)
    name, width = fingerprint(left.name or left, right.name or right), left.row_shape[0]
    added = right.column_blocks or [ColumnBlock("columns", 0, right.row_shape[0])]
    blocks = (
        *(left.column_blocks or [ColumnBlock("image", 0, width)]),
        *(ColumnBlock(kind, width + start, width + stop) for kind, start, stop in added),
    )
    both = engine.share_features(left), engine.share_features(right)
    calls = ((*both, np.arange(*span)) for span in itertools.pairwise(left.starts))
    shards = list(engine.keep(join_rows, calls, len(left.sizes), gpu=False))
    shape = (width + right.row_shape[0],)
    return Features(
        shards, left.sizes, shape, engine.fetch, left.parts, left.is_sparse, name, blocks
    )


def join_rows(left: Features, right: Features, rows: np.ndarray, *, device: str) -> Matrix:
    first, second = left.take(rows), right.take(rows)
    if left.is_sparse:
        return sparse.hstack([first, sparse.csr_array(second.astype(np.float32))], format="csr")
    dense = second if isinstance(second, np.ndarray) else second.toarray()
    most = float(np.finfo(np.float16).max)
    return np.hstack([first, dense.clip(-most, most)], dtype=np.float16)
