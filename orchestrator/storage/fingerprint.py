"""Short names for contents, equal only when the contents are."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from labelfleet.workers.features import Features


def fingerprint(*values: Any) -> str:
    digest = hashlib.sha256()
    _feed(digest, values)
    return digest.hexdigest()[:32]


def _feed(digest: Any, value: Any) -> None:
    digest.update(f"<{type(value).__name__}>".encode())
    if isinstance(value, np.ndarray):
        digest.update(f"{value.dtype}{value.shape}".encode())
        digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
    elif sparse.issparse(value):
        _feed(digest, (value.shape, value.indptr, value.indices, value.data))
    elif isinstance(value, Features):
        _feed(digest, value.parts)
        for index in range(len(value.sizes)):
            _feed(digest, np.asarray(s) if isinstance(s := value.shard(index), np.ndarray) else s)
    elif dataclasses.is_dataclass(value):
        _feed(digest, [getattr(value, field.name) for field in dataclasses.fields(value)])
    elif isinstance(value, Mapping):
        _feed(digest, [(key, value[key]) for key in sorted(value)])
    elif isinstance(value, list | tuple):
        digest.update(str(len(value)).encode())
        for item in value:
            _feed(digest, item)
    else:
        digest.update(repr(value).encode())
