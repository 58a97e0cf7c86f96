"""A column that lists each row's labels, or has one label of an image on each row."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from labelfleet.orchestrator.data import cells, limits
from labelfleet.orchestrator.data.choice import Candidate, Evidence, choose
from labelfleet.orchestrator.data.columns import kinds, label_cells, names, separators
from labelfleet.orchestrator.data.columns.roles import Roles
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.sheet import Sheet
from labelfleet.orchestrator.data.structured import labels_in
from labelfleet.workers.errors import UserError
from labelfleet.workers.targets import Targets

_FRAGMENT = re.compile(r"""\[[^\]]*|\{[^}]*|(tensor|array)\([^)]*|-?[0-9]+\.""", re.DOTALL)
_CONFIDENCES = {"present": 1.0, "absent": 0.0, "minus_one": 0.0, "blank": 1.0}
_CONFIDENCE_WORDS = {"present": 1.0, "positive": 1.0, "absent": 0.0, "negative": 0.0}


@dataclass
class Labels:
    targets: Targets
    layout: dict[str, Any]  # what a later file needs to be read alike
    notes: list[str] = field(default_factory=list)
    rows: np.ndarray | None = None  # in a file of pairs, the first row of each image


def read_label_lists(
    sheet: Sheet, roles: Roles, options: DataOptions, layout: dict[str, Any] | None
) -> Labels:
    name, known = str(roles.labels), layout or {}
    lists, separator, how = sheet.column(name), None, "lists"
    is_predictions = sheet.names == ["id", "labels", "scores"]
    if cells.is_scalar(lists):
        text = sheet.text(name)
        if options.separator is not None:
            separator = separators.typed_separator(options.separator)
        elif name in sheet.class_names:
            separator = separators.NONE
        elif is_predictions:
            separator = ";"
        else:
            has_spaces = bool(roles.image and cells.occurring(text, " ,"))
            context = separators.Context(
                has_spaces
                and not cells.occurring(text, ";|\t")
                and sheet.repeats(str(roles.image)),
                names.is_named(names.ONE_LABEL, name),
                known.get("separator"),
                known.get("inside_labels", ""),
            )
            separator = separators.find_separator(text, context)
        lists = label_cells.split_cells(text, separator)
        if separator or not label_cells.is_bracketed(text[:1000]).any():
            how = separators.describe(separator)
    elif not (cells.is_list(lists) and cells.is_scalar(pc.list_flatten(lists[:0]))):
        lists = _from_objects(name, lists)
    notes, rows, owners = [f"labels from {name!r}, {how}"], None, None

    if roles.image and how == separators.describe(separators.NONE):
        images, owners = sheet.distinct(roles.image)
        if len(images) < sheet.rows:
            rows = cells.first_rows(owners)
            notes.append(f"{sheet.rows:,} pairs of an image and a label, joined by image")
        pattern = names.CERTAINTY if rows is None else names.CONFIDENCE
        for column in (n for n in sheet.names if names.is_named(pattern, n) and n != name):
            if (counts := _confident(sheet, column, options, known, notes)) is not None:
                owners = np.where(counts, owners, -1)
                roles.used.append(column)
    size = sheet.rows if rows is None else len(rows)
    coded = _coded_labels(lists, is_checked=separator is not None and not is_predictions)
    targets = _to_tags(lists, coded, owners, size, sheet.vocabulary)
    if sheet.unsure is not None:
        targets = _with_unsure(targets, sheet.unsure)
    if not targets.schema.names and layout is None:
        raise UserError(f"column {name!r} holds no labels. Name another with --labels.")
    found = {"tags": True, "separator": separator, "pairs": rows is not None}
    return Labels(targets, found | {"min_confidence": options.min_confidence}, notes, rows)


def _from_objects(name: str, column: cells.Column) -> pa.Array:
    with suppress(ValueError, TypeError, AttributeError):
        if column.null_count < len(column):
            return cells.string_lists(map(labels_in, cells.each(column)))
    raise UserError(f"column {name!r} holds nested values. Give a flat list of labels a row.")


def _confident(
    sheet: Sheet, name: str, options: DataOptions, known: dict[str, Any], notes: list[str]
) -> np.ndarray | None:
    """(rows,) whether each pair counts; None if the column holds no confidences."""
    coded = sheet.coded(name)
    try:
        spelled = (_CONFIDENCE_WORDS.get(v.lower(), v.rstrip("%")) for v in coded.values)
        meanings = zip(map(kinds.meaning, coded.values), spelled, strict=True)
        values = np.array([_CONFIDENCES.get(str(meaning), v) for meaning, v in meanings], float)
    except ValueError:
        return None
    least = (
        known.get("min_confidence") if options.min_confidence is None else options.min_confidence
    )
    if least is None:
        top = 1 if values.max() <= 1 else 100 if values.max() > 10 else values.max()
        lowest = float(values[values > 0].min(initial=top))
        candidates = [
            Candidate(least, Evidence.FAIR, f"--min-confidence {least:g}", reason)
            for least, reason in ((lowest, "all above 0"), (max(lowest, top / 2), "the likely"))
        ]
        least = choose(f"some pairs have a low {name!r}, and may not count.", candidates)
    notes.append(f"pairs count from a {name!r} of {least:g} (--min-confidence)")
    return np.asarray((values >= least)[coded.codes])


def _coded_labels(lists: cells.Column, is_checked: bool) -> cells.Coded:
    coded = cells.Coded.of(pc.list_flatten(lists))
    fix = "Check --labels and --separator."
    limits.check_limit("labels", len(coded.values), limits.MAX_LABELS, fix)
    if all(re.fullmatch(r"(-?[0-9]+(\.0*)?(e\+00)?|True|False)?", v) for v in coded.values):
        spellings = {"True": "1", "False": "0"} if len(coded.codes) > len(lists) else {}
        return coded.renamed([spellings.get(v, v.partition(".")[0]) for v in coded.values])
    if is_checked and (fragment := next(filter(_FRAGMENT.fullmatch, coded.values), None)):
        raise UserError(
            f"{fragment[:60]!r} would be a label, but is a piece of a list, vector or object "
            "that is cut short or damaged. Export the column again, or name another with --labels."
        )
    return coded.renamed([cells.clean_name(value) for value in coded.values])


def _to_tags(
    lists: cells.Column,
    coded: cells.Coded,
    owners: np.ndarray | None,
    rows: int,
    vocabulary: Sequence[str] | None,
) -> Targets:
    """Cell i's labels go to row `owners[i]`, or nowhere if that is -1."""
    lengths = cells.to_numpy(pc.list_value_length(lists))
    if vocabulary is None and (width := _vector_width(coded, lengths)):
        titles = [str(position) for position in range(width)]
        is_one = coded.positions(["1"]) == 0
        columns = np.where(is_one, np.arange(len(is_one), dtype=np.int32) % width, -1)
    else:
        found = sorted(filter(None, coded.values), key=cells.natural_order)
        titles = found if vocabulary is None else list(vocabulary)
        if undeclared := sorted(set(found).difference(titles)):
            raise UserError(
                f"labels {cells.listing(undeclared)} are not among the {len(titles):,} that the "
                "file declares."
            )
        cells.warn_of_look_alikes("the labels", found)
        columns = coded.positions(titles)
    owners = np.arange(rows, dtype=np.int32) if owners is None else owners.astype(np.int32)
    owners = np.repeat(owners, lengths)
    if not (kept := (columns >= 0) & (owners >= 0)).all():
        owners, columns = owners[kept], columns[kept]
    entries = (np.ones(len(owners), bool), (owners, columns))
    return Targets.from_tags(titles, sparse.coo_array(entries, shape=(rows, len(titles))))


def _vector_width(coded: cells.Coded, lengths: np.ndarray) -> int:
    """That of indicator vectors such as [0, 1, 1], whose positions are the labels; else 0."""
    values = [value for value in coded.values if value]
    if not all(re.fullmatch(r"nan|-?[0-9]*\.?[0-9]+(e[-+][0-9]+)?", value) for value in values):
        return 0
    filled = lengths[lengths > 0] if "" not in coded.values else lengths[lengths > 1]
    width = int(np.median(filled)) if len(filled) else 0
    if width < 2 or np.mean(filled == width) < 0.8:
        return 0
    are_bits = set(values) <= {"0", "1"}
    if are_bits and (filled == width).all():
        return width
    if are_bits:
        row = np.argmax((lengths != width) & (lengths > 1)) + 1
        raise UserError(f"the labels are 0/1 vectors of length {width}, but not in data row {row}.")
    if len(values) < width or any("." in value for value in values if value.startswith("0")):
        odd = [value for value in values if value not in ("0", "1")]
        raise UserError(
            f"the labels are vectors, but hold {cells.listing(odd, 3)}. Write only 0 and 1, or "
            "one column a label."
        )
    return 0


def _with_unsure(targets: Targets, unsure: cells.Column) -> Targets:
    coded = _coded_labels(unsure, is_checked=False)
    titles = sorted({*targets.schema.names, *coded.values} - {""}, key=cells.natural_order)
    unknown = _to_tags(unsure, coded, None, len(targets), titles).positives
    rows, columns = targets.positives.nonzero()
    columns = cells.Coded(list(targets.schema.names), columns).positions(titles)
    present = sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=unknown.shape)
    return Targets.from_tags(titles, present, unknown > present)
