"""Outputs for words, or for the values of a category, of which nothing rare is stored."""

from dataclasses import dataclass

import numpy as np

FEWEST_ROWS = 5  # a run keeps no value or word that fewer rows hold
BUCKETS_A_VALUE = 4


@dataclass(frozen=True)
class Vocabulary:
    """A common value has its own output, found by its hash.

    Any other value falls into one of `buckets` further outputs, as do values that training never
    saw. So a rare value can be learned from, though the run has no list of them.
    """

    hashes: np.ndarray  # (common values,) their upper 32 bits, ascending
    buckets: int

    @classmethod
    def fit(
        cls, hashes: np.ndarray, rows: np.ndarray, rare: int, most: int
    ) -> tuple["Vocabulary", np.ndarray]:
        """From distinct hashes and the rows that hold each, with buckets for `rare` values.

        Also gives the rows of each common value. There are at most `most` outputs.
        """
        ranked = np.argsort(-rows, kind="stable")[: most * 3 // 4]
        common = ranked[rows[ranked] >= FEWEST_ROWS]
        kept, first = np.unique(hashes[common] >> 32, return_index=True)
        buckets = min(BUCKETS_A_VALUE * rare, most - len(kept))
        return cls(kept.astype(np.int64), max(1, buckets)), rows[common[first]]

    def __len__(self) -> int:
        return len(self.hashes) + self.buckets

    def outputs(self, hashes: np.ndarray) -> np.ndarray:
        upper = (hashes >> 32).astype(np.int64)
        places = np.searchsorted(self.hashes, upper)
        is_common = np.append(self.hashes, -1)[places] == upper
        buckets = (hashes % np.uint64(self.buckets)).astype(np.int64)
        return np.where(is_common, places, len(self.hashes) + buckets).astype(np.int32)
