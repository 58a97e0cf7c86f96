"""Which column is what: from the options, then a run's layout, then the file itself."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data import cells, label_lists, names
from orchestrator.data.formats.arff import read_mulan_labels
from orchestrator.data.names import is_named
from orchestrator.data.options import DataOptions
from orchestrator.data.sheet import Sheet
from orchestrator.data.target_columns import is_flag_column, is_measurement
from workers.errors import UserError

logger = logging.getLogger(__name__)

_SAMPLE_ROWS = 1000
_BIT = r"^[01](\.0)?$"
_NUMBER = r"^[-+.0-9]+$"
_FEWEST_GROUPS = 10  # a column called `group` with fewer values is a trial's arm, say


@dataclass
class Roles:
    """Column names. `image` is None for a table of features."""

    id: str | None = None
    image: str | None = None
    labels: str | None = None
    targets: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    group: str | None = None
    fold: str | None = None
    ignored: list[str] = field(default_factory=list)

    def taken(self) -> set[str | None]:
        single = {self.id, self.image, self.labels, self.group, self.fold}
        return single.union(self.targets, self.features, self.ignored)

    def free(self, sheet: Sheet) -> list[str]:
        taken = self.taken()
        return [name for name in sheet.names if name not in taken]


def assign_roles(
    sheet: Sheet,
    options: DataOptions,
    layout: dict[str, Any] | None,
    images_exist: Callable[[str], bool],
    with_targets: bool = True,
) -> Roles:
    """`images_exist` says whether a column's values name files in the images folder."""
    roles = _from_options(sheet, options, with_targets)
    if layout is not None:
        _from_layout(roles, sheet, layout, with_targets)
    elif not (roles.labels or roles.targets):
        roles.targets = _untaken(roles, sheet.targets or [])
    _find_id(roles, sheet, options, layout, images_exist)
    if not with_targets:
        return roles

    chosen, scores = sheet.names[1::2], sheet.names[2::2]
    if scores == [name + names.PROBABILITY_SUFFIX for name in chosen]:  # as `predict` writes
        roles.targets, roles.ignored = roles.targets or chosen, roles.ignored + scores
    _set_aside(roles, sheet, find_group=layout is None or not layout["group"])
    if not (roles.labels or roles.targets):
        _find_targets(roles, sheet)
    if layout is None and not roles.image and sheet.matrix_numbers is None:
        roles.features = roles.features or roles.free(sheet)
        if not roles.features and roles.id:
            roles.image = roles.id
        elif not roles.features:
            raise UserError(
                "there are labels, but no image column and no features. Name the column of "
                f"images with --id. The columns are {cells.listing(sheet.names, 20)}."
            )
    return roles


def _untaken(roles: Roles, columns: list[str]) -> list[str]:
    taken = roles.taken()
    return [name for name in columns if name not in taken]


def _from_options(sheet: Sheet, options: DataOptions, with_targets: bool) -> Roles:
    roles = Roles(id=options.id and sheet.require(options.id, "--id"))
    if not with_targets:
        return roles
    roles.labels = options.labels and sheet.require(options.labels, "--labels")
    roles.group = options.group and sheet.require(options.group, "--group")
    roles.fold = options.fold_column and sheet.require(options.fold_column, "--fold-column")
    roles.ignored = sheet.select(options.ignore, "--ignore")
    is_xml = isinstance(options.targets, str) and options.targets.lower().endswith(".xml")
    typed = read_mulan_labels(str(options.targets)) if is_xml else options.targets
    roles.targets = [name for name in sheet.select(typed, "--targets") if name not in roles.ignored]
    for name in (roles.id, roles.fold):
        if name and (name == roles.labels or name in roles.targets):
            raise UserError(f"column {name!r} is named as labels and as the id or the fold.")
    roles.features = _untaken(roles, sheet.select(options.features, "--features"))
    # Where only some of the targets are chosen, the others would leak into the features.
    siblings = sheet.targets or [name for name in sheet.columns if is_named(names.TARGET, name)]
    if roles.targets and set(roles.targets) <= set(siblings):
        roles.ignored += _untaken(roles, siblings)
    return roles


def _from_layout(roles: Roles, sheet: Sheet, layout: dict[str, Any], with_targets: bool) -> None:
    def own(columns: list[str | None]) -> list[str]:
        return _untaken(roles, list(filter(None, sheet.match(list(filter(None, columns))))))

    def first(key: str) -> str | None:
        return next(iter(own([layout[key]])), None)

    if layout["image"] != layout["id"]:
        roles.image = first("image")
    roles.id = roles.id or first("id")
    roles.features = own((layout["features"] or {}).get("names", []))
    roles.group = roles.group or first("group")
    if with_targets and not (roles.labels or roles.targets):
        roles.labels, roles.targets = first("labels"), own(layout["targets"])
        matched = zip(layout["targets"], sheet.match(layout["targets"]), strict=True)
        absent = [name for name, found in matched if not found]
        if absent and not layout["tags"]:
            raise UserError(f"the run's target columns {cells.listing(absent)} are not here.")
        if absent and roles.targets:
            logger.warning("No row has the labels %s: they have no column.", cells.listing(absent))
        if not roles.labels and not roles.targets:
            roles.targets = _untaken(roles, sheet.targets or [])
        elif roles.targets and layout["tags"] and not layout["targets_given"]:
            known = set(own(layout["unused"]))
            roles.targets += [
                name
                for name in sheet.targets or roles.free(sheet)
                if name not in known | roles.taken()
                and not is_named(f"{names.FOLD}|{names.ID}|{names.REMARK}", name)
                and is_flag_column(sheet.column(name))
            ]
    roles.ignored += own([*layout["unused"], layout["fold"]])


def _sample(sheet: Sheet, name: str) -> pa.Array:
    column = sheet.columns.get(name)
    usable = column is not None and cells.is_scalar(column)
    return cells.as_text(column[:_SAMPLE_ROWS]) if column and usable else cells.strings([])


def _holds_image_files(sheet: Sheet, name: str) -> bool:
    column = sheet.columns.get(name)
    if column is None or not cells.is_text(column) or not len(column):
        return False
    return bool(cells.matches(_sample(sheet, name), names.IMAGE_FILE).mean() >= 0.5)


def _is_bit(sheet: Sheet, name: str) -> bool:
    """A label or a word count may well be called `file`, `id` or `group`."""
    return sheet.rows > 2 and is_flag_column(sheet.column(name))


def _find_id(
    roles: Roles,
    sheet: Sheet,
    options: DataOptions,
    layout: dict[str, Any] | None,
    images_exist: Callable[[str], bool],
) -> None:
    free = [
        n for n in roles.free(sheet) if n in sheet.columns and cells.is_scalar(sheet.columns[n])
    ]
    if roles.group and roles.group in sheet.columns and _holds_image_files(sheet, roles.group):
        free.append(roles.group)
    files = [name for name in filter(None, [roles.id, *free]) if _holds_image_files(sheet, name)]
    if not roles.id:
        candidates = [
            *filter(None, [roles.image]),
            *(name for name in files if is_named(names.IMAGE, name)),
            *files,
            *(name for name in free if is_named(names.IMAGE, name) and not _is_bit(sheet, name)),
            *sorted(
                (name for name in free if _is_row_id(sheet, name, len(free))),
                key=lambda name: (name.lower() != "id", is_named("unnamed 0|index|idx", name)),
            ),
            *(name for name in free if name == sheet.names[0] and _is_key(sheet, name)),
        ]
        roles.id = next(iter(candidates), None)

    if layout is not None and layout["kind"] == "table":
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
        return
    named = is_named(names.IMAGE, roles.id) and not _has_measurements(sheet, roles.free(sheet))
    if wanted or named or images_exist(roles.id):
        roles.image = roles.id


def _has_measurements(sheet: Sheet, columns: list[str]) -> bool:
    return any(is_measurement(cells.Coded.of(_sample(sheet, name))) for name in columns)


def _is_row_id(sheet: Sheet, name: str, n_free: int) -> bool:
    if not is_named(names.ID, name) or is_named(f"{names.ONE_LABEL}|{names.FOLD}", name):
        return False
    if _is_bit(sheet, name):
        return False
    sample = _sample(sheet, name)
    return name.lower() == "id" or n_free <= 2 or len(sample.unique()) == len(sample)


def _is_key(sheet: Sheet, name: str) -> bool:
    """Whether the first column is short text that differs in every row, or all but labels."""
    if is_named(f"{names.LABEL_LIST}|{names.ONE_LABEL}|{names.TARGET}", name):
        return False
    sample = _sample(sheet, name)
    if cells.matches(sample, r"^[-+.,0-9e]*$|(\s\S+){4}").mean() > 0.2 if len(sample) else True:
        return False
    return len(sheet.names) == 2 or len(sample.unique()) == len(sample)


def _set_aside(roles: Roles, sheet: Sheet, find_group: bool) -> None:
    """Ids, folds and groups are never features or targets, unless an option says so."""
    for name in roles.free(sheet):
        if name not in sheet.columns:
            continue  # the words of a sparse file
        if is_named(names.FOLD, name):
            roles.ignored.append(name)
        elif is_named(names.ONE_LABEL, name) and not (roles.labels or roles.targets):
            continue
        elif is_named(f"{names.GROUP}|{names.ID}|{names.IMAGE}", name):
            if roles.image and _is_bit(sheet, name):
                continue
            if find_group and not roles.group and is_named(names.GROUP, name):
                n_groups = len(sheet.coded(name).values)
                if _FEWEST_GROUPS <= n_groups < sheet.rows:
                    roles.group = name
                    continue
            roles.ignored.append(name)
        elif is_named(names.NOTE, name) and not cells.matches(_sample(sheet, name), _NUMBER).any():
            roles.ignored.append(name)


def _find_targets(roles: Roles, sheet: Sheet) -> None:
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
    only_ids = roles.image or (roles.id and not roles.features and len(free) in (1, len(flags)))

    if named or (lists and (roles.image or len(numbered) < 2)):
        roles.labels = lists[0]
    elif roles.image and len(single) == 1 and ids_repeat(sheet, roles.image):
        roles.labels = single[0]
    elif only_ids and len(free) == 1 and not flags:
        roles.labels = free[0]
    elif roles.image and len(single) > 1 and ids_repeat(sheet, roles.image):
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
        roles.targets = flags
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
    if any(
        2 * cells.matches(_sample(sheet, n), _BIT).sum() > len(_sample(sheet, n)) for n in others
    ):
        return False  # classes 0, 1 and 2 are a target too
    return len(flags) >= 5 * len(others) or any(
        is_named(names.CONTEXT, name) or not _holds_classes(sheet, name) for name in others
    )


def ids_repeat(sheet: Sheet, name: str) -> bool:
    """Whether so many ids come again that a row must be one pair of an image and a label."""
    return bool(pc.count_distinct(sheet.column(name)).as_py() <= 0.9 * sheet.rows)


def _holds_lists(sheet: Sheet, name: str) -> bool:
    column = sheet.columns.get(name)
    if column is None or name in sheet.classes:
        return False
    if cells.is_list(column):
        return cells.is_scalar(cells.whole(column[:0]).flatten())
    sample = _sample(sheet, name)
    found = cells.matches(sample, r"\S\s*[;|]\s*\S") | label_lists.is_bracketed(sample)
    return bool(len(sample) and np.mean(found) >= 0.1)


def _holds_classes(sheet: Sheet, name: str) -> bool:
    """Not measurements, nor text that is each row's own."""
    if not cells.is_scalar(sheet.column(name)):
        return False
    coded = sheet.coded(name)
    return not is_measurement(coded) and len(coded.values) <= max(20, 0.9 * sheet.rows)
