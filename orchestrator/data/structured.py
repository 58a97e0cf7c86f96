"""The labels inside the objects that annotation tools export, such as Label Studio's."""

import re
from typing import Any

# An object's labels are under the first of these keys that it has.
_LABEL_KEYS = (
    "choices",
    "taxonomy",
    r"[a-z]*labels",
    r"(label|class|category|tag|display)?_?name",
    "label|class|category|tag",
    "result|value|annotations|classifications|detections|objects",
    "tags",
)
_BITS = {"0": False, "1": True, "0.0": False, "1.0": True, "false": False, "true": True}


def labels_in(value: Any) -> list[str]:
    """Raises `ValueError` for an object that has no labels in a known place."""
    if isinstance(value, list | tuple | set):
        return [label for item in value for label in labels_in(item)]
    if not isinstance(value, dict):
        return [] if value is None or value != value else [str(value)]
    if not value or value.get("was_cancelled") is True:
        return []
    if all(str(item).lower() in _BITS for item in value.values()) and not _key_of(value):
        return [str(key) for key, item in value.items() if _BITS[str(item).lower()]]
    if (key := _key_of(value)) is None:
        raise ValueError("no labels")
    if key == "taxonomy":  # paths from the root
        return ["/".join(labels_in(path)) for path in value[key]]
    if key == "result":  # also holds typed text, ratings and relations
        return labels_in([part for part in value[key] if _key_of(part.get("value", {}))])
    return labels_in(value[key])


def _key_of(value: dict[Any, Any]) -> str | None:
    keys = (k for pattern in _LABEL_KEYS for k in value if re.fullmatch(pattern, str(k), re.I))
    return next(keys, None)
