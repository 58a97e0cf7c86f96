"""How a user describes a data file. Light to import: the command line builds its flags from it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from labelfleet.orchestrator.config.options import described
from labelfleet.workers.errors import UserError

FOLDER_LABELS = ("folders", "txt", "xml")  # what --labels may say of a folder
_CHOICES = {
    "blank": ("unknown", "absent"),
    "minus_one": ("unknown", "absent", "present", "class"),
    "date_order": ("dmy", "mdy"),
    "zero": ("absent", "unknown"),
    "header": ("yes", "no"),
}


def cells_of(names: Sequence[str]) -> str:
    """Column names as an option takes them: one line of CSV."""
    quoted = ('"{}"'.format(name.replace('"', '""')) if "," in name else name for name in names)
    return ",".join(quoted)


@dataclass(frozen=True)
class DataOptions:
    """Options that say what a file's columns are. The obvious layouts need none."""

    images: str | None = described("Folder of the images; default: the label file's.", "DIR")
    labels: str | None = described("The column that holds lists of labels.", "COLUMN")
    targets: str | None = described("The target columns, one a target.", "A,B,C")
    id: str | None = described("The column that names each row or image.", "COLUMN")
    group: str | None = described("Rows that share a value stay on one side of splits.", "COLUMN")
    ignore: str | None = described("Columns that are neither features nor targets.", "A,B")
    fold_column: str | None = described("The column of test folds for `cv`.", "COLUMN")
    features: str | None = described("A table's feature columns; default: the rest.", "A,B,C")
    categorical: str | None = described("Columns whose numbers are categories.", "A,B")
    separator: str | None = described("Between labels: a character, space, tab or none.", "TEXT")
    blank: str | None = described("A blank in a 0/1 column: unknown or absent.", "MEANING")
    minus_one: str | None = described(
        "A -1 in a 0/1 column: unknown, absent, present or class.", "MEANING"
    )
    header: str | None = described("Whether the first line names the columns.", "yes|no")
    text: str | None = described("Columns of free text.", "A,B")
    dates: str | None = described("Columns of dates or times.", "A,B")
    date_order: str | None = described("In 01/02/2024, which comes first.", "dmy|mdy")
    zero: str | None = described("A 0 beside -1 and 1: absent or unknown.", "MEANING")
    min_confidence: float | None = described("The least confidence of a label that counts.", "P")
    sheet: str | None = described("The worksheet, or JSON key, that holds the rows.", "NAME")
    all_rows: bool = described("Use every row, whatever a split column says.", default=False)

    def __post_init__(self) -> None:
        for field in fields(self):  # Python callers may give paths, and lists of columns
            value = getattr(self, field.name)
            if field.type == str | None:
                text = cells_of(value) if isinstance(value, list | tuple) else value and str(value)
                object.__setattr__(self, field.name, text)
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if value is not None and value not in choices:
                flag = "--" + name.replace("_", "-")
                raise UserError(f"{flag} is {value!r}; use one of: {', '.join(choices)}.")
        if self.labels and self.targets:
            raise UserError(
                "Give --labels (one column of label lists) or --targets (one column a target), "
                "not both."
            )
