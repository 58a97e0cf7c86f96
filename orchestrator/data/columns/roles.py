"""The use of each column of a file."""

from dataclasses import dataclass, field

import numpy as np

from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.data.sheet import Sheet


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
    split: str | None = None
    parts: np.ndarray | None = None  # what `split` says of each row
    ignored: list[str] = field(default_factory=list)
    used: list[str] = field(default_factory=list)  # in reading the labels, as a confidence is
    entities: list[str] = field(default_factory=list)  # ignored ids, of which one may be the group

    def taken(self) -> set[str | None]:
        single = {self.id, self.image, self.labels, self.group, self.fold, self.split}
        return single.union(self.targets, self.features, self.ignored)

    def free(self, sheet: Sheet) -> list[str]:
        return self.untaken(sheet.names)

    def untaken(self, columns: list[str]) -> list[str]:
        taken = self.taken()
        return [name for name in columns if name not in taken]

    def set_labels(self, sheet: Sheet, columns: list[str]) -> None:
        """Several columns, each with one label of a row, are joined into one of lists."""
        self.labels = "..".join(dict.fromkeys([columns[0], columns[-1]]))
        if len(columns) > 1:
            rows = zip(*(cells.each(sheet.text(name)) for name in columns), strict=True)
            sheet.put(self.labels, cells.string_lists(rows))
            self.ignored += columns
