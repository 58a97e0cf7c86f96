"""What lies between the labels of a cell: the readings, each with its evidence."""

import itertools
import logging
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.data.choice import Candidate, Evidence, choose
from labelfleet.orchestrator.data.columns.label_cells import is_bracketed

logger = logging.getLogger(__name__)

MARKS = "\t;|,\n"  # the likeliest first
NONE = ""
WEAK, FAIR, STRONG = Evidence
_WORDS = {" ": "space", "\t": "tab", "\n": "newline", NONE: "none"}
_SAMPLED_CELLS = 20_000


@dataclass(frozen=True)
class Context:
    ids_repeat: bool  # as in a file of pairs
    is_singular: bool  # the column is named like one label
    usual: str | None = None  # the separator of the training file, if this is a later one
    inside_labels: str = ""  # marks that the training file's labels contain


def typed_separator(text: str) -> str:
    return ({word: mark for mark, word in _WORDS.items()} | {"\\t": "\t"}).get(text.lower(), text)


def describe(separator: str) -> str:
    words = {" ": "split at spaces", "\t": "split at tabs", NONE: "one label a cell"}
    return words.get(separator, f"split at {separator!r}")


def find_separator(text: pa.Array, context: Context) -> str:
    found = cells.occurring(text, dict.fromkeys([*MARKS, " ", context.usual or " "]))
    if context.usual in found and context.usual != " ":
        return str(context.usual)
    found = [mark for mark in found if mark not in context.inside_labels]
    if not found or found == [context.usual]:
        return found[0] if found else NONE
    rows = [np.arange(0, len(text), len(text) // _SAMPLED_CELLS + 1)]
    if len(text) > _SAMPLED_CELLS and len(found) > 1:  # a rare mark must be in the sample
        rows += [np.flatnonzero(cells.matches(text, re.escape(mark)))[:20] for mark in found]
    text = cells.take(text, np.unique(np.concatenate(rows)))
    bracketed = is_bracketed(text)
    if cells.matches(text, r'^\{"').any():  # Label Studio writes a single choice bare
        return NONE
    plain = Counter(filter(None, cells.take(text, np.flatnonzero(~bracketed)).to_pylist()))
    found = (
        [mark for mark in found if any(mark in cell for cell in plain)]
        if bracketed.any()
        else found
    )
    question = "the cells of labels can be split in more than one way."
    separator = choose(question, _readings(plain, found, context)) or NONE
    if separator == " ":
        _warn_of_phrases([cell.split() for cell in plain])
    return separator


def _readings(plain: Counter[str], found: list[str], context: Context) -> Iterator[Candidate[str]]:
    """`plain` counts the distinct cells."""

    def reading(mark: str, evidence: Evidence, shown: str | None = None) -> Candidate[str]:
        cell = next((cell for cell in plain if (shown or mark) in cell), "")
        labels = cells.listing(cell.split(mark) if mark else [cell], 4)
        flags = f"--separator {shlex.quote(_WORDS.get(mark, mark))}"
        return Candidate(mark, evidence, flags, f"{cell[:60]!r} is {labels}")

    marks = [mark for mark in found if mark != " "]
    with_mark = {mark: sum(n for cell, n in plain.items() if mark in cell) for mark in marks}
    if marks:
        first = marks[0]
        labels = Counter(x.strip() for cell in plain for x in set(cell.split(first)))
        own = {x.strip() for cell in plain if first in cell for x in cell.split(first)}
        recurs = 2 * sum(labels[label] > 1 for label in own) > len(own)
        evidence = STRONG if recurs else FAIR if 3 * with_mark[first] > plain.total() else WEAK
        yield reading(first, evidence)
        for mark in marks[1:]:
            joined = (label.split(mark) for label in labels if mark in label)
            is_mixed = any(all(x.strip() in labels for x in parts) for parts in joined)
            if is_mixed or with_mark[mark] > 5 * with_mark[first]:
                yield reading(mark, evidence)
        # One class may be called "Pneumonia, viral".
        if marks == [","] and context.ids_repeat and 2 * with_mark[","] < plain.total():
            yield reading(NONE, STRONG if not recurs else evidence, ",")
        elif (
            marks == [","]
            and context.is_singular
            and not recurs
            and 2 * len(plain) <= plain.total()
        ):
            yield reading(NONE, evidence, ",")
    phrases = [cell.split() for cell in plain]
    if " " not in found or not any(re.search(r"[^\s;|,] +[^\s;|,]", cell) for cell in plain):
        return
    uses = Counter(word for phrase in phrases for word in set(phrase))
    recombine = len(uses) < len(phrases) or uses.total() >= max(3 * len(phrases), 1.5 * len(uses))
    if marks:
        if recombine and not context.ids_repeat and 2 * len(uses) < len(labels):
            yield reading(" ", STRONG if context.usual == " " else FAIR)
    elif all(re.search("[0-9]", word) for word in uses):
        yield reading(" ", STRONG)
    else:
        never_alone = not {p[0] for p in phrases if len(p) == 1} & {
            w for p in phrases if p[1:] for w in p
        }
        is_fixed = max(uses.values()) == 1 and plain.total() >= 2 * len(phrases)
        are_names = context.is_singular and never_alone
        yield reading(" ", FAIR if recombine else WEAK)
        yield reading(
            NONE, STRONG if context.ids_repeat else FAIR if is_fixed or are_names else WEAK, " "
        )


def _warn_of_phrases(phrases: list[list[str]]) -> None:
    uses = Counter(word for phrase in phrases for word in set(phrase))
    neighbours = Counter(pair for phrase in phrases for pair in itertools.pairwise(phrase))
    fixed = [f"{a} {b}" for (a, b), n in neighbours.items() if 2 < n == uses[a] == uses[b]]
    if fixed and not all(re.search("[0-9]", word) for word in uses):
        logger.warning(
            "Labels are split at spaces, even in %s, whose words never occur apart. If that is "
            "one label, put ';' between labels.",
            cells.listing(fixed),
        )
