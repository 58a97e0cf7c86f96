"""The readings of a file that does not declare its labels, each with its evidence."""

import shlex
from collections.abc import Iterator

from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.data.choice import Candidate, Evidence, choose
from labelfleet.orchestrator.data.columns import kinds, names
from labelfleet.orchestrator.data.columns.names import is_named
from labelfleet.orchestrator.data.columns.roles import Roles
from labelfleet.orchestrator.data.options import cells_of
from labelfleet.orchestrator.data.sheet import FORMATS, Sheet
from labelfleet.workers.errors import UserError

WEAK, FAIR, STRONG = Evidence
Reading = Candidate[tuple[str, list[str]]]  # "labels" or "targets", and the columns


def find_targets(roles: Roles, sheet: Sheet) -> None:
    question = "more than one choice of columns could hold the labels."
    reading = choose(question, _readings(sheet, roles))
    if reading is None:
        raise UserError(
            "cannot tell which columns hold the labels. Name a column of label lists with "
            "--labels, or one column a target with --targets A,B,C. The columns are "
            f"{cells.listing(sheet.names, 20)}." + f" {FORMATS}" * (len(sheet.names) == 1)
        )
    if reading[0] == "labels":
        roles.set_labels(sheet, reading[1])
    else:
        roles.targets = reading[1]


def _reading(role: str, columns: list[str], evidence: Evidence, reason: str) -> Reading:
    return Candidate(
        (role, columns), evidence, f"--{role} {shlex.quote(cells_of(columns))}", reason
    )


def _readings(sheet: Sheet, roles: Roles) -> Iterator[Reading]:
    free = roles.free(sheet)
    is_flag = {n: n in sheet.columns and kinds.is_flag_column(sheet.columns[n]) for n in free}
    free = [n for n in free if is_flag[n] or not (roles.image and is_named(names.REMARK, n))]
    free = kinds.without_codes(sheet, free)
    flags, others = [n for n in free if is_flag[n]], [n for n in free if not is_flag[n]]
    dense = [name for name in free if name in sheet.columns]
    lists = [name for name in others if kinds.holds_lists(sheet, name)]
    singles = [name for name in dense if is_named(names.ONE_LABEL, name)]
    slots = kinds.slots(sheet, others)

    for name in dense:
        if is_named(names.LABEL_LIST, name) and not (is_flag[name] and len(flags) > 1):
            evidence = STRONG if kinds.has_values(sheet, name) else WEAK
            yield _reading("labels", [name], evidence, "named like a list of labels")
    for name in lists:
        yield _reading("labels", [name], STRONG if name in singles else FAIR, "it holds lists")
    if slots:
        yield _reading("labels", slots, STRONG, "they draw labels from one stock")
    numbered = [n for n in free if is_named(names.TARGET, n) and n not in slots]
    if len(numbered := [n for n in numbered if is_flag[n] or kinds.may_be_target(sheet, n)]) > 1:
        yield _reading("targets", numbered, STRONG, "named like targets")

    listed = "\n".join(str(sheet.held(name)[:1000].to_pylist()) for name in lists)
    flags = [name for name in flags if len(name) < 3 or name not in listed]
    others = [name for name in others if name not in lists and name not in slots]
    if roles.image:
        yield from _beside_images(sheet, roles.image, flags, others, singles)
        return
    for name in singles:
        is_last_class = name == free[-1] and is_named("class", name)
        evidence = STRONG if is_named(names.THE_LABEL, name) or is_last_class else FAIR
        yield _reading("targets" if is_flag[name] else "labels", [name], evidence, "its name")
    rest = [name for name in free if not kinds.is_prose(sheet, name)] or free
    if len(rest) == 1 and (roles.id or roles.features or rest != free):
        yield _reading("targets" if flags else "labels", rest, FAIR, "the only column left")
    elif flags != free or roles.id or roles.features:
        yield from _blocks(sheet, [name for name in free if name not in singles], set(flags))


def _beside_images(
    sheet: Sheet, image: str, flags: list[str], others: list[str], singles: list[str]
) -> Iterator[Reading]:
    classes = [name for name in others if kinds.holds_classes(sheet, name)]
    if len(alone := classes or others) == 1 and not flags:
        yield _reading("labels", alone, FAIR if alone[0] in singles else WEAK, "the only one left")
        return
    if classes and sheet.repeats(image):
        for name in (n for n in classes if kinds.varies_within(sheet, n, image)):
            evidence = STRONG if name in singles else FAIR
            yield _reading("labels", [name], evidence, "one row for each image and label")
    named = [name for name in classes if is_named(names.THE_LABEL, name)]
    for name in named:
        yield _reading("labels", [name], FAIR, "its name")
    # Many 0/1 columns are tags, and a few others beside them, such as an age, describe the image.
    has_context = len(flags) >= 5 * len(others) or any(
        is_named(names.CONTEXT, name) or name not in classes for name in others
    )
    has_third_class = any(kinds.is_mostly_bits(sheet, name) for name in others)
    if not others and flags:
        yield _reading("targets", flags, FAIR if len(flags) > 1 else WEAK, "0/1 columns")
    elif len(flags) > max(2, len(others)) and has_context and not has_third_class:
        yield _reading("targets", flags, FAIR, "0/1 columns")
    if every := list(filter({*flags, *classes}.__contains__, sheet.names)):
        yield _reading("targets", every, FAIR if named else WEAK, "every column of classes")


def _blocks(sheet: Sheet, free: list[str], flags: set[str]) -> Iterator[Reading]:
    """The 0/1 columns of a table, if they form one block at its start or end."""
    block = [name for name in free if name in flags]
    if len(block) < 2 or block not in (free[: len(block)], free[-len(block) :]):
        return
    yield _reading("targets", block, FAIR, "a block of 0/1 columns")
    # A `smoker`, or a yes and no beside 0s and 1s, may be a feature that adjoins the labels.
    edge = kinds.is_in_words(sheet, block[-1] if block[-1] == free[-1] else block[0])
    alike = [
        n for n in block if not is_named(names.TRAIT, n) and kinds.is_in_words(sheet, n) == edge
    ]
    if alike and len(block) < len(free):
        yield _reading("targets", alike, FAIR, "without those that look like features")
