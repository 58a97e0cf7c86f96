"""ARFF, dense and sparse, with the targets that Mulan's XML file or MEKA's `-C` names."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc
from scipy import sparse

from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.data.formats.delimited import split_columns
from labelfleet.orchestrator.data.mulan import find_mulan_targets
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.sheet import Sheet, refuse_repeats
from labelfleet.workers.errors import UserError

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_COMMENT = re.compile(rf"({_QUOTED})|(?<![^\s,}}'\"])%.*|(?<=[0-9])%\s.*")
_VALUE = re.compile(rf"(?:^|,)\s*({_QUOTED}|[^,]*)")
_SPACED_VALUE = re.compile(rf"{_QUOTED}|[^,\s]+")
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.+)", re.IGNORECASE)
_ENTRY = re.compile(rf"\s*([0-9]{{1,9}})\s+({_QUOTED}|[^,\s]+)\s*(?:,|$)")
_PLAIN_SPARSE_ROW = re.compile(r"\{(?:[0-9]{1,9} [^,\s'\"]++(?:, ?(?=[0-9])|(?=\})))*+\}")

Lines = list[tuple[int, str]]


@dataclass(frozen=True)
class _Attribute:
    name: str
    classes: list[str] | None  # of a nominal attribute
    is_text: bool

    @property
    def is_number(self) -> bool:
        return not self.is_text and self.classes in (None, ["0", "1"])


def read(text: str, source: str, options: DataOptions) -> Sheet:
    stripped = enumerate(map(str.strip, text.split("\n")), 1)
    lines = [(number, kept) for number, line in stripped if (kept := _without_comment(line))]
    start = next((i for i, (_, line) in enumerate(lines) if line.lower().startswith("@data")), 0)
    attributes = [
        _attribute(number, line)
        for number, line in lines[:start]
        if not line.lower().startswith("@relation")
    ]
    if not attributes:
        raise UserError("an ARFF file needs @attribute lines and then a @data line.")
    names = [attribute.name for attribute in attributes]
    refuse_repeats(names)

    rows = lines[start + 1 :]
    is_sparse = any(line.startswith("{") for _, line in rows)
    sheet = _read_sparse(rows, attributes) if is_sparse else _read_dense(rows, attributes)
    sheet.classes = {a.name: a.classes for a in attributes if a.classes is not None}
    try:
        sheet.targets = find_mulan_targets(source, names) or _meka_targets(lines[0][1], names)
    except UserError:
        if not (options.targets or options.labels):
            raise
    return sheet


def _without_comment(line: str) -> str:
    if "%" not in line:
        return line
    return _COMMENT.sub(lambda found: found[1] or "", line).rstrip()


def _unquoted(value: str) -> str:
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        return re.sub(r"\\(.)", r"\1", value[1:-1])
    return "" if value == "?" else value


def _values(line: str, width: int | None = None) -> list[str]:
    """Commas separate them; where that does not give `width`, tabs and spaces do too."""
    values = _VALUE.findall(" " + line if line.startswith(",") else line)
    if width and len(values) != width:
        values = _SPACED_VALUE.findall(line)
    return [_unquoted(value.strip()) for value in values]


def _attribute(number: int, line: str) -> _Attribute:
    parts = _ATTRIBUTE.fullmatch(line)
    if parts is not None:
        name, kind = cells.clean_name(_unquoted(parts[1]) or parts[1]), parts[2]
        if kind.startswith("{") and "}" in kind:
            listed = kind[1 : kind.rindex("}")].strip()
            is_spaced = "," not in listed and len(_SPACED_VALUE.findall(listed)) > 1
            classes = map(cells.category_name, _values(listed, 2 if is_spaced else None))
            return _Attribute(name, list(dict.fromkeys(filter(None, classes))), False)
        if re.match("numeric|real|integer|string|date", kind, re.IGNORECASE):
            return _Attribute(name, None, kind.lower().startswith(("string", "date")))
    raise UserError(
        f"line {number} is not a numeric, nominal, string or date @attribute: {line[:60]!r}."
    )


def _read_dense(rows: Lines, attributes: list[_Attribute]) -> Sheet:
    text = "\n".join(line for _, line in rows)
    columns = (
        None if re.search("['\"]", text) else split_columns(text.encode(), ",", len(attributes))
    )
    if columns is not None:
        columns = [pc.replace_substring_regex(column, r"^\s*\?\s*$", "") for column in columns]
    else:
        parsed = [_values(line, len(attributes)) for _, line in rows]
        for (number, _), values in zip(rows, parsed, strict=True):
            if len(values) != len(attributes):
                raise UserError(
                    f"line {number} has {len(values)} values for {len(attributes)} attributes."
                )
        columns = [cells.strings(row[index] for row in parsed) for index in range(len(attributes))]
    return Sheet.of("ARFF", [attribute.name for attribute in attributes], columns)


def _sparse_tokens(number: int, line: str, width: int) -> list[str]:
    """Index, value, index, value..."""
    if _PLAIN_SPARSE_ROW.fullmatch(line):
        return line[1:-1].replace(",", " ").split()
    if not line.startswith("{"):
        if len(values := _VALUE.findall(line)) == width:
            return [token for pair in enumerate(values) for token in map(str, pair)]
    elif line.endswith("}") and not _ENTRY.sub("", line[1:-1]).strip():
        return [token for entry in _ENTRY.findall(line[1:-1]) for token in entry]
    raise UserError(f"line {number} is not of the form `{{0 1, 7 0.5}}`: {line[:60]!r}.")


def _read_sparse(rows: Lines, attributes: list[_Attribute]) -> Sheet:
    width = len(attributes)
    tokens, lengths = [], []
    for number, line in rows:
        found = _sparse_tokens(number, line, width)
        tokens += found
        lengths.append(len(found) // 2)
    owners = np.repeat(np.arange(len(rows)), lengths)
    indices = np.fromiter(map(int, tokens[0::2]), np.int64, len(owners))
    if (indices >= width).any():
        raise UserError(
            f"line {rows[owners[indices.argmax()]][0]} has index {indices.max()}, but the "
            f"{width} attributes are numbered from 0."
        )
    coded = cells.Coded.of(cells.strings(tokens[1::2]))
    texts = [_unquoted(value) for value in coded.values]

    numeric = np.array([attribute.is_number for attribute in attributes])[indices]
    numbers = np.zeros(len(texts))
    for code in np.unique(coded.codes[numeric]):
        try:
            numbers[code] = float(texts[code] or "nan")
        except ValueError:
            entry = np.argmax(numeric & (coded.codes == code))
            raise UserError(
                f"line {rows[owners[entry]][0]} has {texts[code]!r} for the numeric attribute "
                f"{attributes[indices[entry]].name!r}."
            ) from None
    places = (owners[numeric].astype(np.int32), indices[numeric].astype(np.int32))
    matrix = sparse.csr_array((numbers[coded.codes[numeric]], places), (len(rows), width))
    matrix.eliminate_zeros()

    columns = {}
    for index, attribute in enumerate(attributes):
        if not attribute.is_number:
            # An entry that is left out has the first of the declared values.
            values = [attribute.classes[0] if attribute.classes else ""] * len(rows)
            for entry in np.flatnonzero(indices == index):
                values[owners[entry]] = texts[coded.codes[entry]]
            columns[attribute.name] = cells.strings(values)
    return Sheet(
        "sparse ARFF",
        len(rows),
        columns,
        matrix,
        {a.name: index for index, a in enumerate(attributes) if a.is_number},
        order=[attribute.name for attribute in attributes],
    )


def _meka_targets(relation: str, names: list[str]) -> list[str] | None:
    option = re.search(r"^@relation.*?[:\s]-C\s+(-?[0-9]+)", relation, re.IGNORECASE)
    count = int(option[1]) if option else 0
    if abs(count) >= len(names):
        raise UserError(f"@relation says -C {count}, but there are only {len(names)} attributes.")
    return (names[:count] if count > 0 else names[count:]) if count else None
