"""Data files, image folders and tables in memory, read as a `Dataset`."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data import cells, image_files, limits, splits
from labelfleet.orchestrator.data.columns import feature_columns, kinds, leaks, names, separators
from labelfleet.orchestrator.data.columns.assignment import assign_roles
from labelfleet.orchestrator.data.columns.label_lists import Labels, read_label_lists
from labelfleet.orchestrator.data.columns.roles import Roles
from labelfleet.orchestrator.data.columns.target_columns import read_target_columns
from labelfleet.orchestrator.data.dataset import Dataset, Table
from labelfleet.orchestrator.data.formats import memory
from labelfleet.orchestrator.data.formats.detect import read_sheet
from labelfleet.orchestrator.data.image_paths import ImageFinder, trained_ids
from labelfleet.orchestrator.data.options import FOLDER_LABELS, DataOptions
from labelfleet.orchestrator.data.parquet_table import ParquetTable
from labelfleet.orchestrator.data.sheet import Sheet, naming
from labelfleet.orchestrator.data.texts import Texts, row_numbers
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
    """A labelled file, folder or table in memory. `layout`, from a run, stands in for the options.

    With `on_disk`, the features of a Parquet folder or a large Parquet file are a `ParquetTable`.
    """
    with naming(_name_of(given)):
        return _Reader(given, options, layout, with_targets=True).labelled(on_disk)


def from_memory(table: Any, layout: Layout, options: DataOptions = _NO_OPTIONS) -> Dataset:
    """Rows to predict from a table or a list of dicts, by name, or an array, by position."""
    return _read_unlabelled(table, layout, options, on_disk=False)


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
    if files:
        return _read_unlabelled(files[0], layout, options, on_disk)

    ids, paths, passed_over = [], [], []
    for item in typed:
        if item not in folders:
            ids.append(item)
            paths.append(storage.absolute(item))
            continue
        listed = storage.list_files(item, recursive=True)
        inside = image_files.images_in(item, listed)
        if not inside and len(typed) == 1 and any(map(_may_hold_rows, listed)):
            return _read_unlabelled(item, layout, options, on_disk)
        if not inside:
            raise UserError(f"There are no images in {item}, nor in its subfolders.")
        passed_over += sorted(set(listed).difference(inside))
        ids += inside if len(typed) == 1 else [storage.join(item, name) for name in inside]
        paths += [storage.join(storage.absolute(item), name) for name in inside]
    if layout["features"]:
        kind = "images and columns" if layout["kind"] == "images" else "a table"
        raise UserError(
            f"This run was trained on {kind}, and {typed[0]} has no columns. "
            "Give a data file with the same feature columns."
        )
    _count_passed_over(passed_over)
    return Dataset(typed[0], ids, None, images=paths, layout=layout)


def _may_hold_rows(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in ("", ".parquet", ".pq", ".parq", ".xml")


def _count_passed_over(files: list[str]) -> None:
    suffixes = Counter(
        "hidden"
        if image_files.is_hidden(name)
        else os.path.splitext(name)[1].lower() or "no suffix"
        for name in files
    )
    if files:
        counts = ", ".join(f"{count:,} {kind}" for kind, count in suffixes.most_common(8))
        logger.warning(
            "Passed over %s files that are hidden or not images: %s.", f"{len(files):,}", counts
        )


def _name_of(given: Any) -> str:
    return os.fspath(given) if isinstance(given, str | os.PathLike) else memory.SOURCE


def _is_image(path: str) -> bool:
    return names.is_image_file(path) or (storage.is_file(path) and image_files.is_dicom(path))


def _read_unlabelled(given: Any, layout: Layout, options: DataOptions, on_disk: bool) -> Dataset:
    with naming(_name_of(given)):
        return _Reader(given, options, layout, with_targets=False).unlabelled(on_disk)


def _open(given: Any, options: DataOptions, layout: Layout | None, with_targets: bool) -> Sheet:
    if isinstance(given, str | os.PathLike):
        return read_sheet(os.fspath(given), options)
    if with_targets or layout is None or memory.has_names(given):
        return memory.read_table(given, options.id)
    if layout["kind"] == "images":
        raise UserError("this run was trained on images. Give their paths, not an array.")
    kept = layout["features"]
    return memory.read_array(given, kept, feature_columns.feature_names(kept))


class _Reader:
    """One file on its way from columns to a `Dataset`."""

    def __init__(
        self, given: Any, options: DataOptions, layout: Layout | None, with_targets: bool
    ) -> None:
        self.source, self.layout = _name_of(given), layout
        self.sheet = sheet = _open(given, options, layout, with_targets)
        if not sheet.rows:
            raise UserError("there are no data rows.")
        if layout and layout["kind"] == "images" and (sheet.matrix is not None or sheet.targets):
            raise UserError("this is a table of features, but the run was trained on images.")
        if options.labels in FOLDER_LABELS and not sheet.find(str(options.labels)):
            options = replace(options, labels=None) if storage.is_folder(self.source) else options
        self.options, self.notes = options, list[str]()
        self.finder = ImageFinder(self.source, sheet, options.images, layout or {})
        self.roles: Roles = assign_roles(sheet, options, layout, self.finder.exist, with_targets)

    def labelled(self, on_disk: bool) -> Dataset:
        sheet, roles, labels = self.sheet, self.roles, self._labels()
        if self.layout is None and not self.options.features and roles.features:
            self._drop_copies(labels.targets)
        if not roles.group and not (self.layout or {}).get("group"):
            roles.group = leaks.find_group(sheet, roles, labels.targets, labels.rows)
        data = self._dataset(labels.targets, labels.rows, on_disk)

        rows = slice(None) if labels.rows is None else labels.rows
        data = replace(
            data,
            groups=leaks.group_codes(self.source, sheet, roles.group)[rows]
            if roles.group
            else None,
            folds=_fold_codes(sheet, roles.fold)[rows] if roles.fold else None,
            parts=None if roles.parts is None else roles.parts[rows],
        )
        unused = [
            n for n in roles.ignored + roles.free(sheet) if n not in (roles.group, *roles.used)
        ]
        self.notes += labels.notes
        self.notes += [f"groups from {roles.group!r}"] if roles.group else []
        self.notes += [f"folds from {roles.fold!r}"] if roles.fold else []
        if data.parts is not None:
            self.notes.append(f"{roles.split!r} marks {splits.describe(data.parts)} rows")
        self.notes += [f"not used: {cells.listing(unused)}"] if unused else []
        self._log(data)
        joined = "".join(labels.targets.schema.names)
        described = {
            "kind": "images" if roles.image else "table",
            "format": sheet.format,
            **{
                k: getattr(roles, k)
                for k in ("id", "image", "labels", "targets", "group", "fold", "split")
            },
            "targets_given": bool(self.options.targets),
            "unused": unused,
            # Marks that are part of a label separate nothing in a later file.
            "inside_labels": "".join(mark for mark in separators.MARKS + " " if mark in joined),
        }
        return replace(data, layout=described | data.layout | labels.layout)

    def unlabelled(self, on_disk: bool) -> Dataset:
        layout, image, rows = self.layout or {}, self.roles.image, None
        is_pairs = layout.get("pairs") and image and self.sheet.find(layout["labels"])
        if is_pairs and self.source != memory.SOURCE:
            rows = cells.first_rows(self.sheet.distinct(str(image))[1])
            self.notes.append(f"{self.sheet.rows:,} pairs of an image and a label, joined by image")
        data = self._dataset(None, rows, on_disk)
        if self.source != memory.SOURCE:
            self._log(data)
        return replace(data, layout=layout)

    def _log(self, data: Dataset) -> None:
        described = (self.source, self.sheet.format, f"{len(data):,}", "; ".join(self.notes))
        logger.info("Read %s (%s): %s rows; %s.", *described)

    def _labels(self) -> Labels:
        sheet, roles = self.sheet, self.roles
        for name in {roles.labels, *roles.targets}.intersection(sheet.class_names):
            sheet.name_classes(str(name))
        if roles.labels:
            return read_label_lists(sheet, roles, self.options, self.layout)
        dense = (name for name in roles.features if name in sheet.columns and not roles.image)
        has_numbers = any(kinds.share(sheet, name, kinds.NUMBER) > 0.5 for name in dense)
        return read_target_columns(sheet, roles.targets, self.options, self.layout, has_numbers)

    def _drop_copies(self, targets: Targets) -> None:
        roles = self.roles
        if copies := leaks.copies_of_targets(self.sheet, roles.features, targets):
            if len(copies) == len(roles.features):
                raise UserError(
                    f"the only feature columns, {cells.listing(copies)}, are copies of the labels. "
                    "Add others, or name these with --features."
                )
            roles.features = [name for name in roles.features if name not in copies]
            roles.ignored += copies
            self.notes.append(f"{cells.listing(copies)} would give the labels away (--features)")

    def _dataset(self, targets: Targets | None, rows: np.ndarray | None, on_disk: bool) -> Dataset:
        """`rows` are those to keep, where pairs were joined."""
        sheet, roles = self.sheet, self.roles
        ids = Texts(sheet.text(roles.id)) if roles.id else row_numbers(sheet.rows)
        data = Dataset(self.source, ids, None, layout={"features": None})
        if not roles.image or roles.features:
            table, kept = self._features(on_disk and not roles.image)
            data = replace(data, table=table, layout={"features": kept})
        data = replace(data if rows is None else data.take(rows), targets=targets)
        return self._with_images(data, roles.image, rows) if roles.image else data

    def _with_images(self, data: Dataset, column: str, rows: np.ndarray | None) -> Dataset:
        pictures = self.sheet.pictures
        files = pictures[1] if pictures and pictures[0] == column else self.sheet.text(column)
        if not (lengths := cells.to_numpy(pc.binary_length(files))).all():
            raise UserError(
                f"data row {lengths.argmin() + 1} names no image in column {column!r}. "
                "Fill the cell, or remove the row."
            )
        files = files if rows is None else cells.take(files, rows)
        folder = self.finder.folder(files, data.targets)
        found: Layout = {"images": folder}
        if data.targets is not None and self.layout is None and not pictures:
            found["trained_ids"] = trained_ids(files, data.targets)
            found["source"] = (
                None if self.source == memory.SOURCE else storage.absolute(self.source)
            )
        self.notes.insert(0, f"images from {column!r}" + ("" if pictures else f", in {folder}"))
        return replace(data, images=self.finder.paths(files, folder), layout=data.layout | found)

    def _features(self, on_disk: bool) -> tuple[Table, Layout]:
        sheet, roles = self.sheet, self.roles
        table: Table
        if self.layout is None:
            table, kept = feature_columns.read_features(
                sheet.in_memory(), roles.features, self.options
            )
        else:
            kept = self.layout["features"]
            table = feature_columns.match_features(sheet.in_memory(), kept, self.options.date_order)
        if sheet.files is not None:
            own = list(filter(None, sheet.match(feature_columns.feature_names(kept))))
            table = ParquetTable(
                sheet.files.parts, sheet.stored_names(own), kept, self.options.date_order
            )
            if not on_disk:
                limits.check_memory(3 * sheet.files.decoded_bytes * len(own) // len(sheet.names))
                table = table.read()
        self.notes += [f"ids from {roles.id!r}"] if roles.id and not roles.image else []
        self.notes.append(f"{table.shape[1]:,} features")
        if set(feature_columns.kinds_of(kept).values()) - {"number"}:
            fix = "correct with --categorical, --text or --dates"
            self.notes[-1] += f" ({'; '.join([*feature_columns.describe(kept), fix])})"
        return table, kept


def _fold_codes(sheet: Sheet, name: str) -> np.ndarray:
    coded = sheet.coded(name)
    if "" in coded.values:
        raise UserError(f"data row {coded.first_row('')} has no fold in column {name!r}.")
    return coded.positions(sorted(coded.values, key=cells.natural_order))
