"""A column that lists each row's labels."""

import ast
import csv
import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from labelfleet.orchestrator.data import cells, limits
from labelfleet.workers.errors import UserError
from labelfleet.workers.targets import Targets

logger = logging.getLogger(__name__)

MARKS = "\t;|,\n"  # the first that occurs is the separator
NONE = ""
_TYPED = {"space": " ", "tab": "\t", "\\t": "\t", "none": NONE}
_BRACKETED = r"""^(\[[^\[\]]*\]|\{[^{}]*\}|[\[({]\s*['"](?s:.*)[\])}]|set\(\))$"""
_STRING = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""


def typed_separator(text: str) -> str:
    return _TYPED.get(text.lower(), text)


def describe_separator(separator: str) -> str:
    words = {" ": "split at spaces", "\t": "split at tabs", NONE: "one label a cell"}
    return words.get(separator, f"split at {separator!r}")


def is_bracketed(text: cells.Column) -> np.ndarray:
    return cells.matches(text, _BRACKETED)


def find_separator(
    text: pa.Array, ids_repeat: bool, usual: str | None = None, inside_labels: str = ""
) -> str:
    """`usual` and `inside_labels` are what the training file showed, if this is a later one."""
    text = text.take(cells.from_numpy(np.flatnonzero(~is_bracketed(text))))
    counts = {
        mark: int(cells.to_numpy(pc.match_substring(text, mark)).sum())
        for mark in dict.fromkeys([*MARKS, " ", usual or " "])
    }
    if usual and usual != " " and counts[usual]:
        return usual
    marks = [mark for mark in MARKS if counts[mark] and mark not in inside_labels]
    if marks == [","] and ids_repeat and 2 * counts[","] < len(text):
        return NONE  # one row a pair, with the odd label such as "Pneumonia, viral"
    if marks:
        _refuse_mixed(text, marks, counts)
        return marks[0]
    if not counts[" "] or " " in inside_labels:
        return NONE
    return " " if usual == " " else _space_or_none(text, ids_repeat)


def _refuse_mixed(text: pa.Array, marks: list[str], counts: dict[str, int]) -> None:
    if len(marks) == 1:
        return
    labels = set(cells.Coded.of(pc.split_pattern(text, marks[0]).flatten()).values)
    for mark in marks[1:]:
        joined = sorted(label for label in labels if mark in label)
        suspects = [x for x in joined if all(part.strip() in labels for part in x.split(mark))]
        if suspects or (joined and counts[mark] > 5 * counts[marks[0]]):
            raise UserError(
                f"both {marks[0]!r} and {mark!r} seem to separate labels, as in "
                f"{(suspects or joined)[0]!r}. Use one throughout, or name it with --separator."
            )


def _space_or_none(text: pa.Array, ids_repeat: bool) -> str:
    """Words that recombine are labels; words that always come together are one label."""
    phrases = [cell.split() for cell in pc.unique(text).to_pylist() if cell]
    uses = Counter(word for phrase in phrases for word in set(phrase))
    are_codes = all(re.search("[0-9]", word) for word in uses)
    if are_codes:
        return " "
    if len(uses) < len(phrases) and not ids_repeat:
        _warn_of_phrases(phrases, uses)
        return " "
    if ids_repeat:
        return NONE
    if max(uses.values()) == 1 and len(text) >= 2 * len(phrases):
        return NONE
    if uses.total() >= 3 * len(phrases) and uses.total() >= 1.5 * len(uses):
        _warn_of_phrases(phrases, uses)
        return " "
    example = " ".join(next(phrase for phrase in phrases if len(phrase) > 1))
    raise UserError(
        f"{example[:60]!r} could be one label or several. Pass --separator space to split at "
        "spaces, or --separator none to keep each cell whole."
    )


def _warn_of_phrases(phrases: list[list[str]], uses: Counter[str]) -> None:
    neighbours = Counter(pair for phrase in phrases for pair in itertools.pairwise(phrase))
    fixed = [f"{a} {b}" for (a, b), n in neighbours.items() if 2 < n == uses[a] == uses[b]]
    if fixed:
        logger.warning(
            "Labels are split at spaces, even in %s, whose words never occur apart. If that is "
            "one label, put ';' between labels.",
            cells.listing(fixed),
        )


def join_slots(columns: Sequence[pa.Array]) -> pa.Array | None:
    """Lists from columns such as `label1`, `label2`, if they draw distinct words from one stock."""
    rows = [list(filter(None, row)) for row in zip(*(c.to_pylist() for c in columns), strict=True)]
    first, *others = (set(column.unique().to_pylist()) - {""} for column in columns)
    shared = [word for word in first & set().union(*others) if cells.natural_order(word)[0]]
    if shared and all(len(set(row)) == len(row) for row in rows):
        return cells.string_lists(rows)
    return None


def split_cells(text: pa.Array, separator: str) -> pa.Array:
    """Lists of labels. A cell that is a Python or JSON list is read as one."""
    bracketed = is_bracketed(text)
    if not bracketed.any():
        if separator == " ":
            return pc.utf8_split_whitespace(text)
        if separator:
            return pc.split_pattern(text, separator)
        return pa.LargeListArray.from_arrays(cells.from_numpy(np.arange(len(text) + 1)), text)
    lists = []
    for row, (cell, is_list) in enumerate(zip(text.to_pylist(), bracketed, strict=True), 1):
        if is_list:
            lists.append(_list_items(cell, row))
        else:
            lists.append(cell.split(separator) if separator else [cell])
    return cells.string_lists(lists)


def _list_items(cell: str, row: int) -> list[str]:
    inner = cell.removeprefix("set")[1:-1]
    if "'" not in inner and '"' not in inner:
        return re.split("[,;]", inner) if re.search("[,;]", inner) else inner.split()
    if "\\" not in inner and '"' not in inner:  # the usual Python list, without a parser's cost
        parts = inner.split("'")
        if len(parts) % 2 and not "".join(parts[0::2]).strip(", \n"):
            return parts[1::2]
    with suppress(ValueError, RecursionError):
        items = json.loads(cell)
        if all(isinstance(item, str | int) for item in items):
            return [str(item) for item in items]
    if cell.startswith("{") and "'" not in inner and ":" not in inner:  # PostgreSQL's arrays
        return next(csv.reader([inner.replace("\n", " ")], skipinitialspace=True))
    # NumPy prints lists without commas, where Python would join the strings.
    if not re.sub(r"np\.str_\(|[,\s)]", "", re.sub(_STRING, "", inner)):
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item) for item in re.findall(_STRING, inner)]
    raise UserError(f"data row {row} is not a sound list of labels: {cell[:60]!r}.")


def to_tags(
    lists: cells.Column, owners: np.ndarray, rows: int, vocabulary: Sequence[str] | None = None
) -> Targets:
    """Cell i's labels go to row `owners[i]`, or nowhere if that is -1."""
    lists = cells.whole(lists)
    if not cells.is_scalar(items := lists.flatten()):
        raise UserError("the label column holds nested values. Give a flat list of labels a row.")
    lengths = cells.to_numpy(pc.list_value_length(lists))
    coded = cells.Coded.of(items)
    limits.check_limit(
        "labels", len(coded.values), limits.MAX_LABELS, "Check --labels and --separator."
    )
    are_whole = all(re.fullmatch(r"(-?[0-9]+(\.0)?)?", value) for value in coded.values)
    clean = cells.category_name if are_whole else cells.clean_name
    coded = coded.renamed([clean(value) for value in coded.values])
    if set(coded.values) == {"0", "1"} and lengths.min() == lengths.max() > 2:
        # Indicator vectors such as [0, 1, 1]: the labels are the positions.
        names = [str(position) for position in range(lengths[0])]
        is_one = coded.codes == coded.values.index("1")
        columns = np.where(is_one, np.arange(len(items)) % len(names), -1)
    else:
        found = sorted(filter(None, coded.values), key=cells.natural_order)
        names = found if vocabulary is None else list(vocabulary)
        if undeclared := sorted(set(found).difference(names)):
            raise UserError(
                f"labels {cells.listing(undeclared)} are not among the {len(names):,} that the "
                "file declares."
            )
        cells.warn_of_look_alikes("the labels", found)
        columns = coded.positions(names)
    owners = np.repeat(owners.astype(np.int32), lengths)
    kept = (columns >= 0) & (owners >= 0)
    entries = (np.ones(kept.sum(), bool), (owners[kept], columns[kept]))
    return Targets.from_tags(names, sparse.coo_array(entries, shape=(rows, len(names))))
