"""Nested arrays, lists, dicts and workers' dataclasses as a NumPy archive, without pickle."""

import dataclasses
import json
import sys
import zipfile
from typing import Any

import numpy as np
from scipy import sparse

from labelfleet.orchestrator.storage import files

# Archives name a class by its module inside the package, as in `workers.units:Model`.
_PACKAGE = "labelfleet."
# What reading a cut or altered archive can raise.
DAMAGE = (zipfile.BadZipFile, OSError, ValueError, KeyError, EOFError, RuntimeError)


def save(location: str, value: Any) -> None:
    arrays: dict[str, Any] = {}
    outline = json.dumps(_outline(value, arrays))
    with files.open_output(location, atomic=False) as file:
        np.savez(file, outline=outline, **arrays)


def load(location: str) -> Any:
    with files.open_input(location) as file, np.lib.npyio.NpzFile(file) as arrays:
        return _filled(json.loads(arrays["outline"].item()), arrays)


def _outline(value: Any, arrays: dict[str, Any]) -> list[Any]:
    """[kind, content] for JSON. The arrays go into `arrays`."""
    if isinstance(value, np.ndarray):
        name = str(len(arrays))
        arrays[name] = value
        return ["array", name]
    if isinstance(value, sparse.csr_array):
        parts = (value.data, value.indices, value.indptr)
        return ["csr", _outline([parts, tuple(map(int, value.shape))], arrays)]
    if isinstance(value, list | tuple):
        return [type(value).__name__, [_outline(item, arrays) for item in value]]
    if isinstance(value, dict):
        return ["dict", _outline(list(value.items()), arrays)]
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        module = type(value).__module__.removeprefix(_PACKAGE)
        return [f"{module}:{type(value).__name__}", _outline(fields, arrays)]
    return ["plain", value]


def _filled(outline: list[Any], arrays: Any) -> Any:
    kind, content = outline
    if kind == "plain":
        return content
    if kind == "array":
        return arrays[content]
    if kind in ("list", "tuple"):
        items = [_filled(item, arrays) for item in content]
        return items if kind == "list" else tuple(items)
    inner = _filled(content, arrays)
    if kind == "csr":
        return sparse.csr_array(*inner)
    return dict(inner) if kind == "dict" else _dataclass(kind, inner)


def _dataclass(kind: str, fields: dict[str, Any]) -> Any:
    module, _, name = kind.partition(":")
    found = getattr(sys.modules.get(_PACKAGE + module), name, None)  # a file never causes an import
    if not (isinstance(found, type) and found.__module__.startswith(_PACKAGE + "workers.")):
        raise ValueError(f"{kind} is not a class of the workers")
    if not dataclasses.is_dataclass(found) or set(fields) != set(found.__dataclass_fields__):
        raise ValueError(f"{kind} has other fields now")
    return found(**fields)
