"""The use of each column of a file."""

from dataclasses import dataclass, field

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
    ignored: list[str] = field(default_factory=list)

    def taken(self) -> set[str | None]:
        single = {self.id, self.image, self.labels, self.group, self.fold}
        return single.union(self.targets, self.features, self.ignored)

    def free(self, sheet: Sheet) -> list[str]:
        taken = self.taken()
        return [name for name in sheet.names if name not in taken]
