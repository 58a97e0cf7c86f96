"""Documents with long-tailed labels, drawn from a topic model."""

import numpy as np
from scipy import sparse

LABELS_A_TOPIC = 40
TOPIC_WORDS, LABEL_WORDS = 30, 6
# Of a document's words: so many from its topic and from anywhere, and for each of its labels.
DRAWN_TOPIC_WORDS, DRAWN_NOISE_WORDS, DRAWN_LABEL_WORDS = 8, 30, 2
OFF_TOPIC = 0.15  # the share of labels that come from another topic than the document's


def documents(
    rows: int, labels: int, width: int, tags_a_row: int = 4, seed: int = 0
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """TF-IDF rows (rows, width), and their tags (rows, labels). Topics and labels follow Zipf."""
    random, topics = np.random.default_rng(seed), labels // LABELS_A_TOPIC

    def zipf(count: int, power: float, size: int | tuple[int, ...]) -> np.ndarray:
        ends = np.cumsum(np.arange(2, count + 2.0) ** -power)
        return np.searchsorted(ends, random.random(size) * ends[-1])

    def some(words: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
        return words[owners[:, None], random.integers(words.shape[1], size=(len(owners), count))]

    topic = zipf(topics, 0.5, rows)
    owner = np.repeat(np.arange(rows), 1 + random.poisson(tags_a_row - 1, rows))
    strays = random.random(len(owner)) < OFF_TOPIC
    homes = np.where(strays, zipf(topics, 0.5, len(owner)), topic[owner])
    tags = homes * LABELS_A_TOPIC + zipf(LABELS_A_TOPIC, 0.8, len(owner))
    parts = [
        (np.arange(rows), zipf(width, 1.0, (rows, DRAWN_NOISE_WORDS))),
        (np.arange(rows), some(zipf(width, 0.4, (topics, TOPIC_WORDS)), topic, DRAWN_TOPIC_WORDS)),
        (owner, some(zipf(width, 0.4, (labels, LABEL_WORDS)), tags, DRAWN_LABEL_WORDS)),
    ]
    cells = [(np.repeat(own, words.shape[1]), words.ravel()) for own, words in parts]
    x = _counted(*map(np.concatenate, zip(*cells, strict=True)), (rows, width))
    rarity = 1 + np.log(rows / np.bincount(x.indices, minlength=width).clip(1))
    x.data = (1 + np.log(x.data)) * rarity[x.indices].astype(np.float32)
    x.data /= np.repeat(np.sqrt(np.add.reduceat(x.data**2, x.indptr[:-1])), np.diff(x.indptr))
    return x, _counted(owner, random.permutation(labels)[tags], (rows, labels)).sign()


def _counted(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    cells = (rows.astype(np.int32), columns.astype(np.int32))
    return sparse.csr_array((np.ones(len(rows), np.float32), cells), shape)
