"""What a run says about some rows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Predictions:
    """Rows in the input's order.

    For tags, `labels[i]` holds row i's tags, likeliest first. For multi-dimensional data it holds
    one class for each of `targets`. `scores[i]` holds their probabilities.
    """

    ids: list[str]
    labels: list[list[str]]
    scores: list[list[float]]
    targets: tuple[str, ...] | None = None  # None for tags

    def __len__(self) -> int:
        return len(self.ids)
