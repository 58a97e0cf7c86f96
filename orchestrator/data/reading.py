"""Data files, image folders and tables in memory, read as a `Dataset`."""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data import cells, image_paths
from labelfleet.orchestrator.data.columns import feature_columns, label_lists, names
from labelfleet.orchestrator.data.columns.assignment import assign_roles
from labelfleet.orchestrator.data.columns.roles import Roles
from labelfleet.orchestrator.data.columns.target_columns import (
    Reading,
    is_flag_column,
    meaning,
    read_targets,
)
from labelfleet.orchestrator.data.dataset import Dataset
from labelfleet.orchestrator.data.formats import memory
from labelfleet.orchestrator.data.formats.detect import read_sheet
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.parquet_table import ParquetTable
from labelfleet.orchestrator.data.sheet import Sheet
from labelfleet.workers.errors import UserError
from labelfleet.workers.targets import Targets

logger = logging.getLogger(__name__)

_NO_OPTIONS = DataOptions()
Layout = dict[str, Any]


def read_dataset(
    given: Any,
    options: DataOptions = _NO_OPTIONS,
    layout: Layout | None = None,
    on_disk: bool = False,
) -> Dataset:
    """A labelled file or table in memory. `layout`, from a run, stands in for the options.

    With `on_disk`, the features of a Parquet folder or a large Parquet file are a `ParquetTable`.
    """
    source = _name_of(given)
    with naming(source):
        sheet, roles = _open(given, options, layout, with_targets=True)
        data, notes = _read_rows(source, sheet, roles, options, layout)
        data = replace(
            data,
            groups=_group_codes(source, sheet, roles.group),
            folds=_fold_codes(sheet, roles.fold),
        )
        if roles.labels:
            data, found, label_notes = _with_label_lists(data, sheet, roles, options, layout)
        else:
            data, found, label_notes = _with_target_columns(data, sheet, roles, options, layout)

    unused = roles.ignored + roles.free(sheet)
    notes += label_notes
    notes += [f"groups from {roles.group!r}"] if roles.group else []
    notes += [f"folds from {roles.fold!r}"] if roles.fold else []
    notes += [f"not used: {cells.listing(unused)}"] if unused else []
    logger.info(
        "Read %s (%s): %s rows; %s.", source, sheet.format, f"{len(data):,}", "; ".join(notes)
    )
    described = {
        "kind": "images" if roles.image else "table",
        "format": sheet.format,
        **{
            key: getattr(roles, key)
            for key in ("id", "image", "labels", "targets", "group", "fold")
        },
        "targets_given": bool(options.targets),
        "unused": unused,
    }
    return _placed(replace(data, layout=described | data.layout | found), on_disk)


def read_inputs(
    inputs: Sequence[storage.Location],
    layout: Layout,
    options: DataOptions = _NO_OPTIONS,
    on_disk: bool = False,
) -> Dataset:
    """Rows to predict: image files, folders of them, or one data file. Labels are not read."""
    typed = [os.fspath(item) for item in inputs]
    if not typed:
        raise UserError("There is nothing to predict. Give images, folders or a data file.")
    folders = {item for item in typed if not names.is_image_file(item) and storage.is_folder(item)}
    files = [item for item in typed if item not in folders and not _is_image(item)]
    if files and len(typed) > 1:
        problem = "is not an image" if storage.is_file(files[0]) else "does not exist"
        raise UserError(f"{files[0]} {problem}. Give images and folders, or one data file alone.")
    if files or (folders and len(typed) == 1 and layout["kind"] != "images"):
        return _placed(_read_unlabelled(typed[0], layout, options), on_disk)
    if layout["kind"] != "images":
        raise UserError(
            f"This run was trained on a table, and {typed[0]} is not one. "
            "Give a data file with the same feature columns."
        )

    ids, paths = [], []
    for item in typed:
        if item not in folders:
            ids.append(item)
            paths.append(storage.absolute(item))
            continue
        inside = image_paths.images_in(item)
        if not inside:
            raise UserError(f"There are no images in {item}, nor in its subfolders.")
        ids += inside if len(typed) == 1 else [storage.join(item, name) for name in inside]
        paths += [storage.join(storage.absolute(item), name) for name in inside]
    return Dataset(typed[0], ids, None, images=paths, layout=layout)


def from_memory(table: Any, layout: Layout, options: DataOptions = _NO_OPTIONS) -> Dataset:
    """Rows to predict from a table or a list of dicts, by name, or an array, by position."""
    return _read_unlabelled(table, layout, options)


def _placed(data: Dataset, on_disk: bool) -> Dataset:
    if isinstance(data.table, ParquetTable) and not on_disk:
        return replace(data, table=data.table.read())
    return data


def _name_of(given: Any) -> str:
    return os.fspath(given) if isinstance(given, str | os.PathLike) else memory.SOURCE


@contextmanager
def naming(source: str) -> Iterator[None]:
    """Starts the message of any mistake with the file that has it."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{source}: ", *error.args) from None


def _is_image(path: str) -> bool:
    return names.is_image_file(path) or (storage.is_file(path) and image_paths.is_dicom(path))


def _open(
    given: Any, options: DataOptions, layout: Layout | None, with_targets: bool
) -> tuple[Sheet, Roles]:
    source = _name_of(given)
    if isinstance(given, str | os.PathLike):
        sheet = read_sheet(source, options)
    elif with_targets or layout is None or memory.has_names(given):
        sheet = memory.read_table(given)
    elif layout["kind"] == "images":
        raise UserError("this run was trained on images. Give their paths, not an array.")
    else:
        kept = layout["features"]
        sheet = memory.read_array(given, kept, feature_columns.feature_names(kept))
    if not sheet.rows:
        raise UserError("there are no data rows.")
    if layout and layout["kind"] == "images" and (sheet.matrix is not None or sheet.targets):
        raise UserError("this is a table of features, but the run was trained on images.")

    def images_exist(column: str) -> bool:
        ids = sheet.text(column)[:20].to_pylist()
        folder, found = image_paths.find_folder(ids, source, options.images, None)
        return found and any(map(names.is_image_file, image_paths.locate_images(ids, folder)))

    return sheet, assign_roles(sheet, options, layout, images_exist, with_targets)


def _read_unlabelled(given: Any, layout: Layout, options: DataOptions) -> Dataset:
    source = _name_of(given)
    with naming(source):
        sheet, roles = _open(given, options, layout, with_targets=False)
        data, notes = _read_rows(source, sheet, roles, options, layout)
    if layout.get("pairs") and roles.image and sheet.find(layout["labels"]):
        data, _ = _one_row_an_image(data, sheet, roles.image)
        notes.append(f"{sheet.rows:,} pairs of an image and a label, joined by image")
    if source != memory.SOURCE:
        logger.info(
            "Read %s (%s): %s rows; %s.", source, sheet.format, f"{len(data):,}", "; ".join(notes)
        )
    return replace(data, layout=layout)


def _read_rows(
    source: str, sheet: Sheet, roles: Roles, options: DataOptions, layout: Layout | None
) -> tuple[Dataset, list[str]]:
    """Ids, and images or features."""
    ids = sheet.text(roles.id).to_pylist() if roles.id else list(map(str, range(1, sheet.rows + 1)))
    if roles.image:
        files = ids if roles.image == roles.id else sheet.text(roles.image).to_pylist()
        if "" in files:
            raise UserError(
                f"data row {files.index('') + 1} names no image in column {roles.image!r}. "
                "Fill the cell, or remove the row."
            )
        remembered = layout and layout.get("images")
        folder, _ = image_paths.find_folder(files, source, options.images, remembered or None)
        paths = image_paths.locate_images(files, folder)
        data = Dataset(source, ids, None, paths, layout={"images": folder, "features": None})
        return data, [f"images from {roles.image!r}, in {folder}"]

    table: Any
    if layout is None:
        categorical = sheet.select(options.categorical, "--categorical")
        table, kept = feature_columns.read_features(sheet.in_memory(), roles.features, categorical)
    else:
        kept = layout["features"]
        table = feature_columns.match_features(sheet.in_memory(), kept)
    if sheet.files is not None:
        own = list(filter(None, sheet.match(feature_columns.feature_names(kept))))
        table = ParquetTable(sheet.files.parts, sheet.stored_names(own), kept)
        table = table.read() if feature_columns.is_sparse(kept) else table
    notes = [f"ids from {roles.id!r}"] if roles.id else []
    notes.append(f"{table.shape[1]:,} features")
    if kept.get("categorical"):
        notes[-1] += f" (categories in {cells.listing(kept['categorical'], 4)})"
    return Dataset(source, ids, None, table=table, layout={"features": kept}), notes


def _with_label_lists(
    data: Dataset, sheet: Sheet, roles: Roles, options: DataOptions, layout: Layout | None
) -> tuple[Dataset, Layout, list[str]]:
    assert roles.labels is not None
    lists, separator, known = sheet.column(roles.labels), None, layout or {}
    repeats = bool(roles.image and sheet.repeats(roles.image))
    how = "lists"
    if not cells.is_list(lists):
        text = sheet.text(roles.labels)
        if options.separator is not None:
            separator = label_lists.typed_separator(options.separator)
        elif sheet.names == ["id", "labels", "scores"]:  # as `predict` writes
            separator = ";"
        else:
            separator = label_lists.find_separator(
                text, repeats, known.get("separator"), known.get("inside_labels", "")
            )
        lists = label_lists.split_cells(text, separator)
        if separator or not label_lists.is_bracketed(text[:1000]).any():
            how = label_lists.describe_separator(separator)
    notes = [f"labels from {roles.labels!r}, {how}"]

    owners = np.arange(sheet.rows)
    if roles.image and how == label_lists.describe_separator(label_lists.NONE):
        data, owners = _one_row_an_image(data, sheet, roles.image)
    is_pairs = len(data) < sheet.rows
    if is_pairs:
        notes.append(f"{sheet.rows:,} pairs of an image and a label, joined by image")
        for name in roles.free(sheet):
            if names.is_named(names.CONFIDENCE, name) and is_flag_column(sheet.column(name)):
                coded = sheet.coded(name)
                present = np.array([meaning(value) == "present" for value in coded.values])
                owners = np.where(present[coded.codes], owners, -1)
                roles.features.append(name)
                notes.append(f"only pairs whose {name!r} is 1 count")
    targets = label_lists.to_tags(lists, owners, len(data), sheet.vocabulary)
    if not targets.schema.names and layout is None:
        raise UserError(f"column {roles.labels!r} holds no labels. Name another with --labels.")
    found = {"tags": True, "separator": separator, "pairs": is_pairs}
    return replace(data, targets=targets), found | _inside_labels(targets), notes


def _inside_labels(targets: Targets) -> Layout:
    """Marks that are part of a label, and so separate nothing in a later file."""
    joined = "".join(targets.schema.names)
    return {"inside_labels": "".join(mark for mark in label_lists.MARKS + " " if mark in joined)}


def _one_row_an_image(data: Dataset, sheet: Sheet, column: str) -> tuple[Dataset, np.ndarray]:
    """The first row of each image, and the new place of every row."""
    owners = cells.to_numpy(sheet.text(column).dictionary_encode().indices)
    first = np.unique(owners, return_index=True)[1]
    return data if len(first) == len(data) else data.take(first), owners


def _with_target_columns(
    data: Dataset, sheet: Sheet, roles: Roles, options: DataOptions, layout: Layout | None
) -> tuple[Dataset, Layout, list[str]]:
    known = layout or {}
    reading = Reading(
        known.get("tags"),
        options.blank or known.get("blank"),
        options.minus_one or known.get("minus_one"),
    )
    forced = sheet.select(options.categorical, "--categorical") + known.get("as_classes", [])
    kept = data.layout["features"] or {}
    has_features = not kept.get("sparse", True) and len(kept["categorical"]) < len(kept["names"])
    sheet.load(roles.targets)
    targets, notes = read_targets(sheet, roles.targets, reading, has_features, forced)
    if layout is not None:  # the run's spelling, where this file has another
        spelling = dict(zip(sheet.match(layout["targets"]), layout["targets"], strict=True))
        own = tuple(spelling.get(name, name) for name in roles.targets)
        targets = replace(targets, schema=replace(targets.schema, names=own))
    elif targets.schema.classes is not None:
        for name, classes in zip(roles.targets, targets.schema.classes, strict=True):
            if not classes:
                raise UserError(f"target column {name!r} is empty. Leave it out with --ignore.")
    kind = "0/1 label" if reading.tags else "multi-class target"
    notes.insert(0, f"{len(roles.targets):,} {kind} columns: {cells.listing(roles.targets)}")
    found = asdict(reading) | {"as_classes": [name for name in roles.targets if name in forced]}
    return replace(data, targets=targets), found | _inside_labels(targets), notes


def _group_codes(source: str, sheet: Sheet, name: str | None) -> np.ndarray | None:
    """Hashes, so that a group has one code in every file. A blank cell is a group of its own."""
    if name is None:
        return None

    def hashed(text: str) -> int:
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 2

    coded = sheet.coded(name)
    codes = np.array([hashed(value) if value else -1 for value in coded.values])[coded.codes]
    blank = np.flatnonzero(codes < 0)
    codes[blank] = hashed(f"{os.path.basename(source)!a} {sheet.rows}") + blank
    return codes


def _fold_codes(sheet: Sheet, name: str | None) -> np.ndarray | None:
    if name is None:
        return None
    coded = sheet.coded(name)
    if "" in coded.values:
        raise UserError(f"data row {coded.first_row('')} has no fold in column {name!r}.")
    return coded.positions(sorted(coded.values, key=cells.natural_order))
