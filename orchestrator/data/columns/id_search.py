"""Finds the column that names the rows, and whether they are images."""

from collections.abc import Callable
from typing import Any

import numpy as np

from labelfleet.orchestrator.data import cells, splits
from labelfleet.orchestrator.data.columns import dates, kinds, names
from labelfleet.orchestrator.data.columns.names import is_named
from labelfleet.orchestrator.data.columns.roles import Roles
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.sheet import Sheet
from labelfleet.workers.errors import UserError


def find_id(
    roles: Roles,
    sheet: Sheet,
    options: DataOptions,
    layout: dict[str, Any] | None,
    images_exist: Callable[[str], bool],
) -> None:
    is_table = layout is not None and layout["kind"] == "table"
    if sheet.pictures and not is_table:
        roles.image = sheet.pictures[0]
    free = [n for n in roles.free(sheet) if n in sheet.columns and cells.is_scalar(sheet.held(n))]
    inputs = sheet.select(options.text, "--text") + sheet.select(options.dates, "--dates")
    free = [name for name in free if name not in inputs]
    if roles.group and kinds.holds_image_files(sheet, roles.group):
        free.append(roles.group)
    files = [n for n in filter(None, [roles.id, *free]) if kinds.holds_image_files(sheet, n)]
    # Beside nothing but labels, even two words are the input rather than a name.
    spaces = 1 if len(sheet.names) - len(roles.targets[1:]) <= 2 else 4
    candidates = [
        *filter(None, [roles.id, roles.image]),
        *(name for name in files if is_named(names.IMAGE, name)),
        *files,
        *(name for name in free if is_named(names.IMAGE, name) and not is_bit(sheet, name)),
        *(
            name
            for name in _row_names(sheet, free)
            if options.images or not kinds.is_prose(sheet, name, spaces) or images_exist(name)
        ),
    ]
    roles.id = next(iter(candidates), None)
    if is_table:
        return
    wanted = layout is not None or bool(options.images)
    if wanted and not roles.id and free:
        roles.id = free[0] if len(sheet.names) <= 2 or images_exist(free[0]) else None
    if wanted and not roles.id:
        raise UserError(
            "no column names images. Name it with --id. "
            f"The columns are {cells.listing(sheet.names, 20)}."
        )
    if not roles.id or roles.image or (not wanted and (options.features or sheet.targets)):
        return
    if files:
        roles.image = roles.id if roles.id in files else files[0]
    elif all(
        v.isalpha() and splits.part_named(v) is not None for v in sheet.sample(roles.id).to_pylist()
    ):
        raise UserError(
            f"column {roles.id!r} marks training and test rows, and cannot name them. "
            "Name the right column with --id."
        )
    elif wanted or (is_named(names.IMAGE, roles.id) and not _has_measurements(sheet, roles)):
        roles.image = roles.id
    else:
        roles.image = roles.id if images_exist(roles.id) else None


def is_bit(sheet: Sheet, name: str) -> bool:
    """A label or a word count may well be called `file`, `id` or `group`."""
    return sheet.rows > 2 and kinds.is_flag_column(sheet.held(name))


def _has_measurements(sheet: Sheet, roles: Roles) -> bool:
    free = (name for name in roles.free(sheet) if not is_named(names.REMARK, name))
    return any(kinds.is_measurement(cells.Coded.of(sheet.sample(name))) for name in free)


def _row_names(sheet: Sheet, free: list[str]) -> list[str]:
    """Columns named like an id, the likeliest first; then a first column that looks like one."""
    named = [
        name
        for name in free
        if (is_named(names.ID, name) or name in sheet.index)
        and not is_named(f"{names.ONE_LABEL}|{names.FOLD}", name)
        and not is_bit(sheet, name)
        and (name.lower() == "id" or len(free) <= 2 or _is_unique(sheet, name))
    ]
    named.sort(key=lambda name: (name.lower() != "id", is_named(names.INDEX, name)))
    return named + [name for name in free[:1] if name == sheet.names[0] and _is_key(sheet, name)]


def _is_unique(sheet: Sheet, name: str) -> bool:
    return len(sheet.sample(name).unique()) == len(sheet.sample(name))


def _is_key(sheet: Sheet, name: str) -> bool:
    """Whether the column counts up, or has each row's own text."""
    if is_named(f"{names.LABEL_LIST}|{names.ONE_LABEL}|{names.TARGET}", name):
        return False
    sample, is_unique = sheet.sample(name), _is_unique(sheet, name)
    if cells.matches(sample, r"^[0-9]+$").all():
        texts = sample.to_pylist()
        counts_up = len(texts) >= 20 and np.mean(np.diff(np.array(texts, float)) == 1) > 0.95
        is_padded = any(len(text) > 1 and text.startswith("0") for text in texts)
        return is_unique and bool(counts_up or is_padded or is_named(names.KEY, name))
    if dates.looks_like_dates(sample):  # they are each row's own too, but are features
        return False
    is_value = cells.matches(sample, r"^[-+.,0-9e]*$")
    return bool(is_value.mean() <= 0.2) and (is_unique or len(sheet.names) == 2)
