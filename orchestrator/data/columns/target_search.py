"""Finds the labels or targets of a file that does not declare them."""

import re

import numpy as np

from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.data.columns import label_lists, names
from labelfleet.orchestrator.data.columns.names import is_named
from labelfleet.orchestrator.data.columns.roles import Roles
from labelfleet.orchestrator.data.columns.target_columns import is_flag_column, is_measurement
from labelfleet.orchestrator.data.sheet import SAMPLE_ROWS, Sheet
from labelfleet.workers.errors import UserError

_BIT = r"^[01](\.0)?$"


def find_targets(roles: Roles, sheet: Sheet) -> None:
    free = roles.free(sheet)
    is_flag = {name: name in sheet.columns and is_flag_column(sheet.columns[name]) for name in free}
    if roles.image:
        free = [name for name in free if is_flag[name] or not is_named(names.REMARK, name)]
    elif "scores" in free and len(free) == 2:  # predictions
        roles.ignored.append(free.pop(free.index("scores")))
    # The label column of a file whose rows have none is blank throughout, like a 0/1 column.
    named = [
        name
        for name in free
        if name in sheet.columns
        and is_named(names.LABEL_LIST, name)
        and not (is_flag[name] and sum(is_flag.values()) > 1)
    ]
    lists = named or [name for name in free if not is_flag[name] and _holds_lists(sheet, name)]
    if len(lists) > 1:
        raise UserError(
            f"more than one column could hold the labels: {cells.listing(lists)}. "
            "Name one with --labels, or one column a target with --targets."
        )
    single = [name for name in free if is_named(names.ONE_LABEL, name) and name in sheet.columns]
    numbered = [name for name in free if is_named(names.TARGET, name)]
    flags = [name for name in free if is_flag[name]]
    only_ids = roles.image or (
        roles.id
        and not roles.features
        and len(free) in (1, len(flags))
        and not 1 < len(numbered) < len(free)
    )
    slots = [name for name in free if is_named(names.SLOT, name) and not is_flag[name]]
    if len(slots) > 1 and not lists:
        joined = label_lists.join_slots([sheet.text(name) for name in slots])
        if joined is not None:
            named = lists = [f"{slots[0]}..{slots[-1]}"]
            sheet.columns[lists[0]] = joined
            roles.ignored += slots

    if named or (lists and (roles.image or len(numbered) < 2)):
        roles.labels = lists[0]
    elif roles.image and len(single) == 1 and sheet.repeats(roles.image):
        roles.labels = single[0]
    elif only_ids and len(free) == 1 and not flags:
        roles.labels = free[0]
    elif roles.image and len(single) > 1 and sheet.repeats(roles.image):
        pass  # pairs, with the label in one of several columns
    elif only_ids and _is_tags_with_context(sheet, flags, [n for n in free if not is_flag[n]]):
        roles.targets = flags
    elif only_ids and len(numbered) < 2:
        roles.targets = [name for name in free if is_flag[name] or _holds_classes(sheet, name)]
    elif len(numbered) > 1:
        roles.targets = numbered
    elif len(single) == 1 and not is_flag[single[0]]:
        roles.labels = single[0]
    elif 2 <= len(flags) < len(free) + bool(roles.features) and flags in (
        free[: len(flags)],
        free[-len(flags) :],
    ):
        # A `smoker` of yes and no beside labels of 0 and 1 is hardly one of them.
        in_words = {
            bool(cells.matches(sheet.sample(name), "[a-z]{2}").mean() > 0.5) for name in flags
        }
        roles.targets = flags if len(in_words) == 1 else []
    if not (roles.labels or roles.targets):
        raise UserError(
            "cannot tell which columns hold the labels. Name a column of label lists with "
            "--labels, or one column a target with --targets A,B,C. "
            f"The columns are {cells.listing(sheet.names, 20)}."
        )


def _is_tags_with_context(sheet: Sheet, flags: list[str], others: list[str]) -> bool:
    """Whether the columns beside the 0/1 ones only describe the image, as an age does."""
    if len(flags) <= max(2, len(others)):
        return False
    if any(2 * cells.matches(sheet.sample(n), _BIT).sum() > len(sheet.sample(n)) for n in others):
        return False  # classes 0, 1 and 2 are a target too
    return len(flags) >= 5 * len(others) or any(
        is_named(names.CONTEXT, name) or not _holds_classes(sheet, name) for name in others
    )


def copies_of_labels(roles: Roles, sheet: Sheet) -> list[str]:
    """0/1 columns that repeat the label lists, and would give the answers away as features."""
    if not roles.labels:
        return []
    listed = [str(cell) for cell in sheet.held(roles.labels)[:SAMPLE_ROWS].to_pylist()]
    everything, copies = "\n".join(listed), []
    for name in roles.free(sheet):
        if name in sheet.columns and name in everything and is_flag_column(sheet.columns[name]):
            ones = cells.matches(sheet.sample(name), r"^(1(\.0)?|true|yes|x)$")
            label = re.compile(rf"(^|[\s;,|'\"\[]){re.escape(name)}($|[\s;,|'\"\]])")
            if ones.tolist() == [bool(label.search(cell)) for cell in listed]:
                copies.append(name)
    return copies


def _holds_lists(sheet: Sheet, name: str) -> bool:
    column = sheet.columns.get(name)
    if column is None or name in sheet.classes:
        return False
    if cells.is_list(column):
        return cells.is_scalar(cells.whole(column[:0]).flatten())
    sample = sheet.sample(name)
    found = cells.matches(sample, r"\S\s*[;|]\s*\S") | label_lists.is_bracketed(sample)
    return bool(len(sample) and np.mean(found) >= 0.1)


def _holds_classes(sheet: Sheet, name: str) -> bool:
    """Not measurements, nor text that is each row's own."""
    if not cells.is_scalar(sheet.column(name)):
        return False
    coded = sheet.coded(name)
    return not is_measurement(coded) and len(coded.values) <= max(20, 0.9 * sheet.rows)
