"""JSON Lines, JSON arrays of records, and COCO annotations."""

import json
from contextlib import suppress
from typing import Any

import pyarrow as pa

from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.data.sheet import Sheet
from labelfleet.workers.errors import UserError

_CONSTANTS = {"Infinity": "inf", "-Infinity": "-inf"}  # NaN becomes null
# Numbers stay as typed, like the cells of a CSV file.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=_CONSTANTS.get)
# Stands for boxes and the like, which are of no use as labels or features.
_NESTED = pa.list_(pa.struct([]))
_ARROW_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_SAMPLE_CHARACTERS = 200_000


def read_lines(text: str) -> Sheet:
    with suppress(ValueError, KeyError, IndexError, AttributeError, RecursionError):
        return _read_uniform_lines(text)
    records = []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                records.append(_DECODER.decode(line))
            except (json.JSONDecodeError, RecursionError) as error:
                reason = getattr(error, "msg", "nested too deeply")
                raise UserError(
                    f"line {number} is not JSON ({reason}). Write one object a line."
                ) from None
    return from_records("JSON Lines", records)


def _read_uniform_lines(text: str) -> Sheet:
    """Several times faster, for flat records whose fields keep the types of the first lines."""
    from pyarrow import json as arrow_json

    types: dict[str, pa.DataType | None] = {}
    for line in text[: text.rfind("\n", 0, _SAMPLE_CHARACTERS)].split("\n"):
        for key, value in json.loads(line).items():
            types.setdefault(key, None)
            if value is not None and value != []:
                is_list = isinstance(value, list)
                kind = _ARROW_TYPES[type(value[0] if is_list else value)]
                if types[key] != pa.float64():
                    types[key] = pa.list_(kind) if is_list else kind
    schema = pa.schema([(key, kind or pa.string()) for key, kind in types.items()])
    table = arrow_json.read_json(
        pa.BufferReader(text.encode()),
        parse_options=arrow_json.ParseOptions(schema, unexpected_field_behavior="error"),
    )
    return Sheet.of_table("JSON Lines", table)


def read_document(text: str) -> Sheet:
    try:
        document = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return read_lines(text)
        raise UserError(f"line {error.lineno} is not JSON ({error.msg}).") from None
    except RecursionError:
        raise UserError("the JSON is nested too deeply.") from None
    if isinstance(document, list):
        return from_records("JSON", document)
    if isinstance(document, dict) and "images" in document:
        return _from_coco(document)
    if isinstance(document, dict) and all(isinstance(v, list) for v in document.values()):
        return from_records("JSON", [{"id": k, "labels": v} for k, v in document.items()])
    raise UserError(
        "this JSON is not COCO annotations, an array of records, or an object of label lists by id."
    )


def from_records(format: str, records: list[Any]) -> Sheet:
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise UserError(f"record {number} is not a JSON object. Write one object a row.")
    keys = list(dict.fromkeys(key for record in records for key in record))
    names: list[str] = []
    columns: list[cells.Column] = []
    for key in keys:
        values = [record.get(key) for record in records]
        kinds = set(map(type, values))
        if dict in kinds:
            inner = from_records(format, [{} if value is None else value for value in values])
            names += [f"{key}.{name}" for name in inner.names]
            columns += inner.columns.values()
            continue
        names.append(str(key))
        if list in kinds:
            lists = [value if isinstance(value, list) else [value] for value in values]
            if any(isinstance(item, list | dict) for row in lists for item in row):
                columns.append(pa.nulls(len(lists), _NESTED))
            else:
                columns.append(cells.string_lists([list(map(_text, row)) for row in lists]))
        else:
            columns.append(cells.strings(map(_text, values)))
    return Sheet.of(format, names, columns)


def _text(value: Any) -> str:
    return "" if value is None or value != value else str(value)


def _from_coco(document: dict[str, Any]) -> Sheet:
    try:
        categories = {entry["id"]: _text(entry["name"]) for entry in document.get("categories", [])}
        labels: dict[str, list[str]] = {entry["id"]: [] for entry in document["images"]}
        files = [_text(entry["file_name"]) for entry in document["images"]]
        pairs = [
            (entry["image_id"], part["category_id"])
            for entry in document.get("annotations", [])
            for part in entry.get("segments_info", [entry])
        ]
    except KeyError as error:
        raise UserError(f"a COCO image, category or annotation has no {error}.") from None
    except (TypeError, AttributeError):
        raise UserError(
            "COCO's images, categories and annotations must be lists of objects."
        ) from None
    if len(labels) < len(files):
        raise UserError("two COCO images have the same id. Give each its own.")
    for image, category in pairs:
        if image not in labels or category not in categories:
            raise UserError(
                f"an annotation joins image {image} to category {category}, but one of them is "
                "not listed under 'images' or 'categories'."
            )
        labels[image].append(categories[category])
    columns = [cells.strings(files), cells.string_lists(list(labels.values()))]
    sheet = Sheet.of("COCO", ["image", "labels"], columns)
    sheet.vocabulary = list(dict.fromkeys(map(cells.clean_name, categories.values())))
    return sheet
