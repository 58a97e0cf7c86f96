"""Short digests of the rows that a run trained on, so that they can be left out of its figures.

A digest keeps fewer bits than it would take to guess its row, so trying values gives many wrong
rows for each true one. A very short digest also matches new rows by chance, and is believed only
when a file has far more matches than chance explains.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy import sparse, special

from labelfleet.orchestrator.scoring.cells import dense
from labelfleet.workers.features import Matrix
from labelfleet.workers.units import Model

LONGEST, STEP = 60, 3  # bits of a digest, and between the lengths in use
KEPT_SHARE = 0.75  # of the bits that it would take to guess a row
RAREST_CHANCE = 1 / 32  # that the shortest digests match a new row
WRONG_FOR_A_TRUE = 20  # guesses that match, for each one that is a training row
SIGNIFICANCE = 1e-4
SAMPLE_ROWS, SAMPLE_COLUMNS = 1000, 64
_MULTIPLIER = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class Overlap:
    rows: np.ndarray  # (rows,) True where a row matches
    chance: float = 0.0  # the share of new rows that match too, if it is not negligible


@dataclass(frozen=True)
class TrainedRows:
    digests: np.ndarray  # sorted uint64; a leading 1 bit marks each one's length
    rows: int
    sequence: int  # one digest of all the rows in their order
    repeats: float  # at most, the share of new rows that honestly equal a row with a short digest
    image_codes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))

    @classmethod
    def of(cls, digests: np.ndarray, bits: np.ndarray | float = 2 * LONGEST) -> "TrainedRows":
        """From (rows,) uint64 digests, and the bits that it would take to guess each row."""
        distinct, places, copies = np.unique(digests, return_inverse=True, return_counts=True)
        size = len(digests)
        lengths = KEPT_SHARE * np.broadcast_to(bits, size)
        guessable = lengths < math.log2(size / SIGNIFICANCE)
        twins = np.count_nonzero(guessable & (copies[places] > 1))
        chance = np.clip(WRONG_FOR_A_TRUE * twins / size, RAREST_CHANCE, 0.5)
        shortest = int(math.log2(len(distinct) / chance))
        extra = (lengths - shortest).clip(0, LONGEST - shortest)
        kept = np.unique(_shortened(digests, shortest + extra // STEP * STEP))
        repeats = (twins + 4 * math.sqrt(twins) + 4) / size if guessable.any() else 0.0
        return cls(kept, size, int(_weighted_sums(digests)[0][-1]), repeats)

    def find(self, digests: np.ndarray) -> Overlap:
        """Which of these rows the run trained on."""
        found, doubtful, chance = np.zeros(len(digests), bool), np.zeros(len(digests), bool), 0.0
        whole = self._find_sequence(digests)
        for length in range(1, LONGEST + 1):
            start, stop = self.digests.searchsorted(np.array([1, 2], "u8") << length).tolist()
            if start == stop:
                continue
            matches = np.isin(_shortened(digests, length), self.digests[start:stop])
            own_chance = (stop - start) / 2**length
            if own_chance * len(digests) < 0.01:
                found |= matches
            else:
                doubtful, chance = doubtful | matches, chance + own_chance
        found |= whole
        # Copies count once, or one common row could pass for many matches.
        trials = len(np.unique(digests[~found]))
        hits = len(np.unique(digests[doubtful & ~found]))
        expected = min(1.0, chance + self.repeats)
        if hits and special.bdtrc(hits - 1, trials, expected) < SIGNIFICANCE:
            return Overlap(found | doubtful, float(chance))
        return Overlap(found)

    def _find_sequence(self, digests: np.ndarray) -> np.ndarray:
        """Where all the training rows stand together in their order, however coarse they are."""
        found = np.zeros(len(digests), bool)
        if len(digests) >= self.rows:
            sums, powers = _weighted_sums(digests)
            windows = sums[self.rows :] - sums[: -self.rows]
            wanted = powers[: len(windows)] * np.uint64(self.sequence)
            for start in np.flatnonzero(windows == wanted):
                found[start : start + self.rows] = True
        return found

    def to_model(self) -> Model:
        info = {"rows": self.rows, "sequence": self.sequence, "repeats": self.repeats}
        return Model({"digests": self.digests, "image_codes": self.image_codes}, info)

    @classmethod
    def from_model(cls, model: Model) -> "TrainedRows":
        return cls(model.arrays["digests"], image_codes=model.arrays["image_codes"], **model.info)


def _shortened(digests: np.ndarray, lengths: np.ndarray | int) -> np.ndarray:
    bits = np.asarray(lengths).astype(np.uint64)
    return np.asarray((digests >> (np.uint64(64) - bits)) | (np.uint64(1) << bits))


def _weighted_sums(digests: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The prefixes of a polynomial hash modulo 2**64, and its powers. Both are (rows + 1,)."""
    powers = np.cumprod(np.insert(np.full(len(digests), _MULTIPLIER, "u8"), 0, 1))
    return np.insert(np.cumsum(digests * powers[:-1]), 0, 0), powers


def guessing_bits(matrix: Matrix) -> np.ndarray:
    """(rows,) a low estimate of the bits that it would take to guess each row of features."""
    sample = matrix[:: -(-matrix.shape[0] // SAMPLE_ROWS)]
    usual = np.zeros(matrix.shape[1]) if sparse.issparse(matrix) else np.median(sample, axis=0)
    unusual = matrix != (0 if sparse.issparse(matrix) else usual)
    shares = np.asarray(unusual.sum(0)).clip(1) / matrix.shape[0]
    bits = -np.log2(shares)
    fullest = np.argsort(-shares, kind="stable")[:SAMPLE_COLUMNS]
    values = dense(sample[:, fullest])
    ranks = np.empty(values.shape)
    for place, column in enumerate(fullest):
        own = values[:, place]
        bits[column] += _value_bits(own[own != usual[column]])
        ranks[:, place] = np.searchsorted(np.sort(own), own)
    # Columns that follow from each other, such as a price and its tax, count once between them.
    ranks -= ranks.mean(0)
    ranks /= np.linalg.norm(ranks, axis=0).clip(1e-9)
    bits[fullest] /= np.square(ranks.T @ ranks).sum(0).clip(1)
    return np.asarray(unusual @ bits.astype(np.float32))


def _value_bits(values: np.ndarray) -> float:
    distinct, counts = np.unique(values.astype(np.float64), return_counts=True)
    if len(distinct) < 2:
        return 0.0
    entropy = float(special.entr(counts / len(values)).sum() / math.log(2))
    if len(distinct) < 0.9 * len(values):
        return entropy
    # Values that hardly repeat have more bits than a sample shows; their spacing tells how many.
    spread = np.ptp(np.quantile(distinct, [0.25, 0.75]))
    return max(entropy, math.log2(spread / np.diff(distinct).min()))
