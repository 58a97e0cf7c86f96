"""JSON Lines, and JSON documents that hold records."""

import json
import shlex
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from labelfleet.orchestrator.data import cells, limits
from labelfleet.orchestrator.data.choice import Candidate, Evidence, choose
from labelfleet.orchestrator.data.columns import names
from labelfleet.orchestrator.data.formats import annotations
from labelfleet.orchestrator.data.formats.text_files import lines_of
from labelfleet.orchestrator.data.sheet import FORMATS, Sheet
from labelfleet.orchestrator.data.splits import part_named
from labelfleet.orchestrator.data.structured import labels_in
from labelfleet.workers.errors import UserError

_CONSTANTS = {"Infinity": "inf", "-Infinity": "-inf"}  # NaN becomes null
# Numbers stay as typed, like the cells of a CSV file.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=_CONSTANTS.get)
# Stands for boxes and the like, which are of no use as labels or features.
_NESTED = pa.list_(pa.struct([]))
_ARROW_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_SAMPLE_BYTES = 200_000
_COLUMN_NAME = f"{names.IMAGE}|{names.ID}|{names.LABEL_LIST}|{names.ONE_LABEL}|{names.TARGET}"


def read_lines(data: bytes) -> Sheet:
    with suppress(ValueError, KeyError, IndexError, AttributeError, RecursionError):
        return _read_uniform_lines(data)
    limits.check_memory(15 * len(data))
    records = []
    for number, line in enumerate(lines_of(data), 1):
        if line.strip():
            try:
                records.append(_DECODER.decode(line))
            except (json.JSONDecodeError, RecursionError) as error:
                reason = getattr(error, "msg", "nested too deeply")
                raise UserError(
                    f"line {number} is not JSON ({reason}). Write one object a line."
                ) from None
    return from_records("JSON Lines", records)


def _read_uniform_lines(data: bytes) -> Sheet:
    """Several times faster, for flat records whose fields keep the types of the first lines."""
    from pyarrow import json as arrow_json

    types: dict[str, pa.DataType | None] = {}
    for line in data[: data.rfind(b"\n", 0, _SAMPLE_BYTES)].split(b"\n"):
        for key, value in json.loads(line).items():
            types.setdefault(key, None)
            if value is not None and value != []:
                is_list = isinstance(value, list)
                kind = _ARROW_TYPES[type(value[0] if is_list else value)]
                if types[key] != pa.float64():
                    types[key] = pa.list_(kind) if is_list else kind
    schema = pa.schema([(key, kind or pa.string()) for key, kind in types.items()])
    table = arrow_json.read_json(
        pa.BufferReader(data),
        parse_options=arrow_json.ParseOptions(schema, unexpected_field_behavior="error"),
    )
    return Sheet.of_table("JSON Lines", table)


def read_document(text: str, source: str, key: str | None) -> Sheet:
    try:
        return _read_document(_DECODER.decode(text), source, key)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return read_lines(text.encode())
        raise UserError(f"line {error.lineno} is not JSON ({error.msg}).") from None
    except RecursionError:
        raise UserError("the JSON is nested too deeply.") from None


def _read_document(document: Any, source: str, key: str | None) -> Sheet:
    if isinstance(document, list):
        return from_records("JSON", document)
    if not isinstance(document, dict):
        raise UserError(f"this JSON holds one value, and no rows. {FORMATS}")
    if not key and "images" in document and {"annotations", "categories"} & set(document):
        return annotations.read_coco(document, source)
    if isinstance(document.get("labels"), dict) and set(document) <= {"labels", "classes"}:
        with suppress(ValueError):
            return annotations.read_fiftyone(document)
    if not key and (records := _as_records(document)):
        return from_records("JSON", records)
    found = dict(_record_lists(document, ""))
    if key and key not in found:
        raise UserError(f"--sheet names {key!r}, but records are under {cells.listing([*found])}.")
    if not key and len(found) > 1 and all(part_named(name) is not None for name in found):
        return from_records("JSON", [r | {"split": name} for name in found for r in found[name]])
    candidates = [
        Candidate(
            name,
            Evidence.FAIR if any(_has_labels(record) for record in records[:9]) else Evidence.WEAK,
            f"--sheet {shlex.quote(name)}",
            f"{len(records):,} records",
        )
        for name, records in found.items()
    ]
    if (key := key or choose("several keys hold records.", candidates)) is None:
        raise UserError(f"this JSON holds no list of records, nor labels by id. {FORMATS}")
    return from_records("JSON", found[key])


def _has_labels(record: dict[str, Any]) -> bool:
    pattern = f"{names.LABEL_LIST}|{names.THE_LABEL}|{names.TARGET}"
    return any(names.is_named(pattern, key) for key in record)


def _as_records(document: dict[str, Any]) -> list[dict[str, Any]] | None:
    """From an object by id, or from the objects by column that pandas writes."""
    values = list(document.values())
    are_files = all(map(names.is_image_file, document))
    if {"columns", "data"} <= set(document) <= {"columns", "data", "index"}:
        with suppress(TypeError, ValueError):
            return [dict(zip(document["columns"], row, strict=True)) for row in document["data"]]
    if not are_files and any(map(_is_records, values)):
        return None
    kinds = set(map(type, values))
    if any(names.is_named(_COLUMN_NAME, key) for key in list(document)[:1000]):
        if len(values) < 2 or kinds not in ({list}, {dict}) or len(set(map(len, values))) > 1:
            return None
        columns = [value.values() if isinstance(value, dict) else value for value in values]
        return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    if kinds == {dict} and (are_files or all(map(_has_labels, values))):
        return [{"id": key} | value for key, value in document.items()]
    if kinds == {list} or (are_files and dict not in kinds):
        return [{"id": key, "labels": value} for key, value in document.items()]
    return None


def _is_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, dict) for v in value)


def _record_lists(document: dict[str, Any], path: str) -> Iterator[tuple[str, list[Any]]]:
    for key, value in document.items():
        if _is_records(value):
            yield path + key, value
        elif isinstance(value, dict) and value and all(map(names.is_image_file, value)):
            yield path + key, _as_records(value) or []
        elif isinstance(value, dict):
            yield from _record_lists(value, f"{path}{key}.")


def from_records(format: str, records: list[Any]) -> Sheet:
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise UserError(f"record {number} is not a JSON object. Write one object a row.")
    keys = dict.fromkeys(key for record in records for key in record)
    limits.check_memory(20 * len(keys) * len(records))
    titles: list[str] = []
    columns: list[cells.Column] = []
    for key in keys:
        values = [record.get(key) for record in records]
        kinds = set(map(type, values)) - {type(None)}
        if kinds == {dict}:
            inner = from_records(format, [value or {} for value in values])
            titles += [f"{key}.{name}" for name in inner.names]
            columns += inner.columns.values()
            continue
        titles.append(str(key))
        columns.append(
            _lists(values) if kinds & {list, dict} else cells.strings(map(_text, values))
        )
    return Sheet.of(format, titles, columns)


def _lists(values: list[Any]) -> cells.Column:
    lists = (value for value in values if isinstance(value, list))
    if not any(isinstance(item, list) for row in lists for item in row):
        with suppress(ValueError, TypeError, AttributeError):
            return cells.string_lists(map(labels_in, values))
    return pa.nulls(len(values), _NESTED)


def _text(value: Any) -> str:
    return "" if value is None or value != value else str(value)
