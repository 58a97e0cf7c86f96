"""The names by which a page shows labels and classes."""

from dataclasses import dataclass

from labelfleet.workers.targets import Schema


@dataclass(frozen=True)
class Names:
    """Looked up one at a time, since a page shows few of what may be a million."""

    schema: Schema
    label_names: dict[str, str]  # readable names by id
    new: frozenset[str] = frozenset()  # labels that are given by their names alone

    def readable(self, name: str) -> str:
        return self.label_names.get(name, name)

    def parts(self, output: int) -> tuple[str, ...]:
        """The id of a tag, or those of a target and its class."""
        if self.schema.classes is None:
            return (self.schema.names[output],)
        target = self.schema.owners[output]
        classes = self.schema.classes[target]
        return self.schema.names[target], classes[output - self.schema.offsets[target]]

    def output(self, output: int) -> str:
        return ": ".join(map(self.readable, self.parts(output)))
