"""Which column is what: from the options, then a run's layout, then the file itself."""

import logging
from collections.abc import Callable
from typing import Any

from labelfleet.orchestrator.data import cells, splits
from labelfleet.orchestrator.data.columns import kinds, names
from labelfleet.orchestrator.data.columns.id_search import find_id, is_bit
from labelfleet.orchestrator.data.columns.names import is_named
from labelfleet.orchestrator.data.columns.roles import Roles
from labelfleet.orchestrator.data.columns.target_search import find_targets
from labelfleet.orchestrator.data.mulan import read_mulan_labels
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.sheet import Sheet
from labelfleet.workers.errors import UserError

logger = logging.getLogger(__name__)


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
        roles.targets = roles.untaken(sheet.targets or [])
    _find_split(roles, sheet, options, layout)
    find_id(roles, sheet, options, layout, images_exist)
    if not with_targets:
        return roles

    if layout is not None:
        roles.ignored += _own(roles, sheet, [*layout["unused"], layout["fold"]])
    chosen, scores = sheet.names[1::2], sheet.names[2::2]  # as `predict` writes
    if scores == [name + names.PROBABILITY_SUFFIX for name in chosen]:
        roles.targets, roles.ignored = roles.targets or chosen, roles.ignored + scores
    roles.ignored += roles.untaken(scores if sheet.names == ["id", "labels", "scores"] else [])
    typed = [sheet.select(getattr(options, flag), f"--{flag}") for flag in ("text", "dates")]
    notes = _set_aside(roles, sheet, [*typed[0], *typed[1]])
    if not (roles.labels or roles.targets):
        find_targets(roles, sheet)
    if layout is None and not roles.image and sheet.matrix_numbers is None:
        roles.features = roles.features or roles.free(sheet) or notes
        roles.ignored = [name for name in roles.ignored if name not in roles.features]
        if not roles.features and roles.id:
            roles.image = roles.id
        elif not roles.features:
            raise UserError(
                "there are labels, but no image column and no features. Name the column of "
                f"images with --id. The columns are {cells.listing(sheet.names, 20)}."
            )
    return roles


def _from_options(sheet: Sheet, options: DataOptions, with_targets: bool) -> Roles:
    roles = Roles(id=options.id and sheet.require(options.id, "--id"))
    if not with_targets:
        return roles
    if labels := sheet.select(options.labels, "--labels"):
        roles.set_labels(sheet, labels)
    roles.group = options.group and sheet.require(options.group, "--group")
    roles.fold = options.fold_column and sheet.require(options.fold_column, "--fold-column")
    roles.ignored += sheet.select(options.ignore, "--ignore")
    is_xml = isinstance(options.targets, str) and options.targets.lower().endswith(".xml")
    typed = read_mulan_labels(str(options.targets)) if is_xml else options.targets
    roles.targets = [name for name in sheet.select(typed, "--targets") if name not in roles.ignored]
    for name in (roles.id, roles.fold):
        if name and (name == roles.labels or name in roles.targets):
            raise UserError(f"column {name!r} is named as labels and as the id or the fold.")
    roles.features = roles.untaken(sheet.select(options.features, "--features"))
    # Where only some of the targets are chosen, the others would leak into the features.
    siblings = sheet.targets or [name for name in sheet.columns if is_named(names.TARGET, name)]
    if roles.targets and set(roles.targets) <= set(siblings):
        roles.ignored += roles.untaken(siblings)
    return roles


def _own(roles: Roles, sheet: Sheet, remembered: list[str | None]) -> list[str]:
    """The free columns of `sheet` among those of a run's layout."""
    return roles.untaken(list(filter(None, sheet.match(list(filter(None, remembered))))))


def _from_layout(roles: Roles, sheet: Sheet, layout: dict[str, Any], with_targets: bool) -> None:
    def first(key: str) -> str | None:
        return next(iter(_own(roles, sheet, [layout[key]])), None)

    if layout["image"] != layout["id"]:
        roles.image = first("image")
    roles.id = roles.id or first("id")
    roles.features = _own(roles, sheet, (layout["features"] or {}).get("names", []))
    roles.group = roles.group or (layout["group"] and sheet.find(layout["group"]))
    if with_targets and not (roles.labels or roles.targets):
        roles.labels, roles.targets = first("labels"), _own(roles, sheet, layout["targets"])
        matched = zip(layout["targets"], sheet.match(layout["targets"]), strict=True)
        absent = [name for name, found in matched if not found]
        if absent and not layout["tags"]:
            raise UserError(f"the run's target columns {cells.listing(absent)} are not here.")
        if absent and roles.targets:
            logger.warning("No row has the labels %s: they have no column.", cells.listing(absent))
        if not roles.labels and not roles.targets:
            roles.targets = roles.untaken(sheet.targets or [])
        elif roles.targets and layout["tags"] and not layout["targets_given"]:
            known = roles.taken().union(_own(roles, sheet, layout["unused"]))
            roles.targets += [
                name
                for name in sheet.targets or roles.free(sheet)
                if name not in known
                and not is_named(f"{names.FOLD}|{names.ID}|{names.REMARK}", name)
                and kinds.is_flag_column(sheet.held(name))
            ]


def _find_split(
    roles: Roles, sheet: Sheet, options: DataOptions, layout: dict[str, Any] | None
) -> None:
    """A column that marks test rows is known by its values, whatever its name."""
    free = [name for name in roles.free(sheet) if name in sheet.columns]
    questions = [name for name in free if is_named("is .*", name)]
    for name in free:
        is_split = is_named(names.SPLIT, name) or name == (layout or {}).get("split")
        if name in questions:
            # Beside `is_bus`, `is_train` is a label; in a table of orders, so is `is_valid`.
            has_images = options.images or any(kinds.holds_image_files(sheet, n) for n in free)
            is_split = len(questions) == 1 and bool(has_images or not is_named("is val.*", name))
        if not cells.is_scalar(column := sheet.columns[name]) or is_named(names.ONE_LABEL, name):
            continue
        first = column[:9].unique().to_pylist() if cells.is_text(column) else []
        if is_split or any(splits.part_named(value or "") is not None for value in first):
            roles.parts = splits.read_parts(name, sheet.coded(name), is_split)
            if roles.parts is not None:
                roles.split = name
                return


def _set_aside(roles: Roles, sheet: Sheet, spared: list[str]) -> list[str]:
    """Ids, folds and notes are never features or targets, unless an option says so.

    Returns the notes that every row has, which are the input where there is no other.
    """
    notes = []
    for name in roles.free(sheet):
        if name not in sheet.columns or name in spared:  # the former are a sparse file's words
            continue
        if is_named(names.ONE_LABEL, name) and not (roles.labels or roles.targets):
            continue
        if is_named(names.FOLD, name) or name in sheet.index:
            roles.ignored.append(name)
        elif is_named(f"{names.GROUP}|{names.ID}|{names.IMAGE}", name):
            if not (roles.image and is_bit(sheet, name)) and not kinds.is_prose(sheet, name):
                roles.ignored.append(name)
                roles.entities.append(name)
        elif is_named(names.ENTITY, name) and kinds.names_entities(sheet, name):
            roles.ignored.append(name)
            roles.entities.append(name)
        elif is_named(names.NOTE, name) and not kinds.share(sheet, name, kinds.NUMBER):
            roles.ignored.append(name)
            notes += [name] * bool(
                cells.matches(sheet.sample(name), ".").sum() > 0.9 * len(sheet.sample(name))
            )
    return notes
