"""Which column is what: from the options, then a run's layout, then the file itself."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.data.columns import names
from labelfleet.orchestrator.data.columns.names import is_named
from labelfleet.orchestrator.data.columns.roles import Roles
from labelfleet.orchestrator.data.columns.target_columns import is_flag_column, is_measurement
from labelfleet.orchestrator.data.columns.target_search import copies_of_labels, find_targets
from labelfleet.orchestrator.data.mulan import read_mulan_labels
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.sheet import Sheet
from labelfleet.workers.errors import UserError

logger = logging.getLogger(__name__)

_NUMBER = r"^[-+.0-9]+$"
_FEWEST_GROUPS = 10  # a column called `group` with fewer values is a trial's arm, say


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

    if layout is not None:
        roles.ignored += _own(roles, sheet, [*layout["unused"], layout["fold"]])
    chosen, scores = sheet.names[1::2], sheet.names[2::2]
    if scores == [name + names.PROBABILITY_SUFFIX for name in chosen]:  # as `predict` writes
        roles.targets, roles.ignored = roles.targets or chosen, roles.ignored + scores
    _set_aside(roles, sheet, find_group=layout is None or not layout["group"])
    if not (roles.labels or roles.targets):
        find_targets(roles, sheet)
    if layout is None and not roles.image and sheet.matrix_numbers is None:
        roles.ignored += copies_of_labels(roles, sheet)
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


def _own(roles: Roles, sheet: Sheet, remembered: list[str | None]) -> list[str]:
    """The free columns of `sheet` among those of a run's layout."""
    return _untaken(roles, list(filter(None, sheet.match(list(filter(None, remembered))))))


def _from_layout(roles: Roles, sheet: Sheet, layout: dict[str, Any], with_targets: bool) -> None:
    def first(key: str) -> str | None:
        return next(iter(_own(roles, sheet, [layout[key]])), None)

    if layout["image"] != layout["id"]:
        roles.image = first("image")
    roles.id = roles.id or first("id")
    roles.features = _own(roles, sheet, (layout["features"] or {}).get("names", []))
    roles.group = roles.group or first("group")
    if with_targets and not (roles.labels or roles.targets):
        roles.labels, roles.targets = first("labels"), _own(roles, sheet, layout["targets"])
        matched = zip(layout["targets"], sheet.match(layout["targets"]), strict=True)
        absent = [name for name, found in matched if not found]
        if absent and not layout["tags"]:
            raise UserError(f"the run's target columns {cells.listing(absent)} are not here.")
        if absent and roles.targets:
            logger.warning("No row has the labels %s: they have no column.", cells.listing(absent))
        if not roles.labels and not roles.targets:
            roles.targets = _untaken(roles, sheet.targets or [])
        elif roles.targets and layout["tags"] and not layout["targets_given"]:
            known = set(_own(roles, sheet, layout["unused"]))
            roles.targets += [
                name
                for name in sheet.targets or roles.free(sheet)
                if name not in known | roles.taken()
                and not is_named(f"{names.FOLD}|{names.ID}|{names.REMARK}", name)
                and is_flag_column(sheet.held(name))
            ]


def _holds_image_files(sheet: Sheet, name: str) -> bool:
    column = sheet.columns.get(name)
    if column is None or not cells.is_text(column) or not len(column):
        return False
    return bool(cells.matches(sheet.sample(name), names.IMAGE_FILE).mean() >= 0.5)


def _is_bit(sheet: Sheet, name: str) -> bool:
    """A label or a word count may well be called `file`, `id` or `group`."""
    return sheet.rows > 2 and is_flag_column(sheet.held(name))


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
    return any(is_measurement(cells.Coded.of(sheet.sample(name))) for name in columns)


def _is_row_id(sheet: Sheet, name: str, n_free: int) -> bool:
    if not is_named(names.ID, name) or is_named(f"{names.ONE_LABEL}|{names.FOLD}", name):
        return False
    if _is_bit(sheet, name):
        return False
    sample = sheet.sample(name)
    return name.lower() == "id" or n_free <= 2 or len(sample.unique()) == len(sample)


def _is_key(sheet: Sheet, name: str) -> bool:
    """Whether the first column names the rows: it counts up, or has each row's own short text."""
    if is_named(f"{names.LABEL_LIST}|{names.ONE_LABEL}|{names.TARGET}", name):
        return False
    sample = sheet.sample(name)
    is_unique = len(sample.unique()) == len(sample)
    if cells.matches(sample, r"^[0-9]+$").all():
        texts = sample.to_pylist()
        counts_up = len(texts) >= 20 and set(np.diff(np.array(texts, float))) == {1}
        is_padded = any(len(text) > 1 and text.startswith("0") for text in texts)
        return is_unique and (counts_up or is_padded or is_named(names.KEY, name))
    is_number_or_sentence = cells.matches(sample, r"^[-+.,0-9e]*$|(\s\S+){4}")
    return bool(is_number_or_sentence.mean() <= 0.2) and (is_unique or len(sheet.names) == 2)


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
        elif is_named(names.NOTE, name) and not cells.matches(sheet.sample(name), _NUMBER).any():
            roles.ignored.append(name)
