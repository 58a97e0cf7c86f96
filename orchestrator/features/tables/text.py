"""Free text as TF-IDF of its words and pairs of words, in any script."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.features.tables.hashing import combine, hash_texts
from labelfleet.orchestrator.features.tables.vocabulary import FEWEST_ROWS, Vocabulary
from labelfleet.workers.features import BlockKind

# In a script without spaces each character is a word, so that pairs stand for its real words.
_ONE_CHARACTER_WORD = (
    r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\p{So}]\pM*)"
)
_BETWEEN_WORDS = r"[^\pL\pN\pM\p{So}]+"
BLOCK_ROWS = 8192
SAMPLE_ROWS = 200_000
IDF_POWER, PAIR_WEIGHT = 1.5, 0.35


@dataclass(frozen=True)
class Text:
    """A term counts once in a row. A rare word shares a bucket, and a rare pair is left out."""

    block: ClassVar[BlockKind] = "text"

    name: str
    vocabulary: Vocabulary
    weights: np.ndarray  # (common terms + 1,) from their rarity; the buckets' is last

    @classmethod
    def fit(cls, name: str, column: cells.Column, most: int) -> "Text":
        step = -(-len(column) // SAMPLE_ROWS)
        column = column.take(cells.from_numpy(np.arange(0, len(column), step)))
        found: tuple[list[np.ndarray], ...] = ([], [])
        for _, *kinds in _terms(column):
            for held, (rows, hashes) in zip(found, kinds, strict=True):
                held.append(hashes[np.unique(combine(hashes, rows.astype("u8")), True)[1]])
        (words, word_rows), (pairs, pair_rows) = (
            np.unique(np.concatenate(held), return_counts=True) for held in found
        )
        hashes, rows = np.concatenate([words, pairs]), np.concatenate([word_rows, pair_rows])
        rare = int(np.count_nonzero(word_rows < FEWEST_ROWS))
        vocabulary, rows = Vocabulary.fit(hashes, rows, rare, most)
        rows = np.append(rows, min(len(column), FEWEST_ROWS // 2))
        weights = (1 + np.log((1 + len(column)) / (1 + rows))) ** IDF_POWER
        weights[:-1][~np.isin(vocabulary.hashes, (words >> 32).astype(np.int64))] *= PAIR_WEIGHT
        return cls(name, vocabulary, weights.round(2))

    @property
    def width(self) -> int:
        return len(self.vocabulary)

    def transform(self, table: pa.Table) -> sparse.csr_array:
        blocks, common = [], len(self.vocabulary.hashes)
        for size, (word_rows, words), (pair_rows, pairs) in _terms(table[self.name]):
            of_pairs = self.vocabulary.outputs(pairs)
            rows = np.concatenate([word_rows, pair_rows[of_pairs < common]])
            outputs = np.concatenate([self.vocabulary.outputs(words), of_pairs[of_pairs < common]])
            counts = sparse.csr_array((np.ones(len(rows)), (rows, outputs)), (size, self.width))
            counts.data = self.weights[np.minimum(counts.indices, common)]
            counts.data /= np.repeat(np.sqrt((counts**2).sum(1)), np.diff(counts.indptr))
            blocks.append(counts.astype(np.float32))
        return sparse.vstack(blocks, format="csr")


Terms = tuple[np.ndarray, np.ndarray]  # each occurrence's row and hash


def _terms(column: cells.Column) -> Iterator[tuple[int, Terms, Terms]]:
    """For each block of rows: its size, its words, and its pairs of neighbouring words."""
    for start in range(0, max(1, len(column)), BLOCK_ROWS):
        text = cells.as_text(column[start : start + BLOCK_ROWS])
        if pc.all(pc.string_is_ascii(text)).as_py():  # Unicode's classes take long to compile
            text = pc.replace_substring_regex(pc.ascii_lower(text), "[^a-z0-9]+", " ")
        else:
            text = pc.utf8_lower(pc.utf8_normalize(text, "NFKD"))
            text = pc.replace_substring_regex(text, _ONE_CHARACTER_WORD, r" \1 ")
            text = pc.replace_substring_regex(text, _BETWEEN_WORDS, " ")
        lists = pc.ascii_split_whitespace(text)
        coded = pc.list_flatten(lists).dictionary_encode()
        distinct, codes = coded.dictionary.to_pylist(), cells.to_numpy(coded.indices)
        filled = np.fromiter(map(bool, distinct), bool, len(distinct))[codes]
        rows = cells.to_numpy(pc.list_parent_indices(lists))[filled].astype(np.int32)
        words, joined = hash_texts(distinct)[codes[filled]], rows[:-1] == rows[1:]
        yield len(text), (rows, words), (rows[1:][joined], combine(words[:-1], words[1:])[joined])
