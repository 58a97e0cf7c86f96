"""How a user describes a data file. Light to import: the command line builds its flags from it."""

from dataclasses import dataclass, field
from typing import Any


def described(text: str, metavar: str | None = None, default: Any = None) -> Any:
    """A dataclass field that is also a command-line option."""
    return field(default=default, metadata={"help": text, "metavar": metavar})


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
