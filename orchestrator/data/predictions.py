"""The labels that a run gives to some rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from labelfleet.orchestrator.data.columns.names import PROBABILITY_SUFFIX


@dataclass(frozen=True, repr=False)
class Predictions:
    """Rows in the input's order.

    For tags, `labels[i]` holds row i's tags, likeliest first. For multi-dimensional data it holds
    one class for each of `targets`. `scores[i]` holds their probabilities. Both are None for
    a target that was left blank.
    """

    ids: list[str]
    labels: list[list[str]]
    scores: list[list[float]]
    targets: tuple[str, ...] | None = None  # None for tags

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        first = [
            f"{one}: {', '.join(filter(None, row))}"
            for one, row in zip(self.ids[:3], self.labels, strict=False)
        ]
        return f"<Predictions of {len(self):,} rows; {'; '.join(first)}{'; ...' * (len(self) > 3)}>"

    @classmethod
    def join(cls, blocks: Sequence["Predictions"]) -> "Predictions":
        return cls(
            [one for block in blocks for one in block.ids],
            [one for block in blocks for one in block.labels],
            [one for block in blocks for one in block.scores],
            blocks[0].targets,
        )

    def columns(self) -> dict[str, list[Any]]:
        """The columns of a file of predictions."""
        scores = [[score and round(score, 6) for score in row] for row in self.scores]
        if self.targets is None:
            return {"id": self.ids, "labels": self.labels, "scores": scores}
        columns: dict[str, list[Any]] = {"id": self.ids}
        for index, target in enumerate(self.targets):
            for name, rows in ((target, self.labels), (target + PROBABILITY_SUFFIX, scores)):
                while name in columns:  # a target may be called `id`
                    name += "_"
                # A row without an answer, such as an unreadable image, has empty lists.
                columns[name] = [row[index] if row else None for row in rows]
        return columns

    def to_pandas(self) -> Any:
        import pandas

        return pandas.DataFrame(self.columns())
