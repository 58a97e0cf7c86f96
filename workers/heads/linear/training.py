"""Fitting labels' weights from their positives and from negatives that are mined in rounds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from labelfleet.workers.heads.linear.compiling import fixed, parts
from labelfleet.workers.heads.linear.solver import Arrays, mine, solve

BLOCK_LABELS = 64
SPARE_ROWS = 16


class Round(NamedTuple):
    """Mining, and then solving. A negative has a loss where it scores above -1."""

    floor: float  # a negative that scores higher may join
    growth: float  # the most that join, as a multiple of the label's positives and SPARE_ROWS
    tolerance: float  # of the gradient


POSITIVES_ONLY = Round(0.0, 0, 0.5)
ROUNDS = (POSITIVES_ONLY, Round(-0.4, 1, 0.5), Round(-0.6, 2, 0.3), Round(-0.8, 4, 0.2))
REFIT_ROUNDS = (POSITIVES_ONLY, Round(-0.8, 4, 0.2))


@dataclass(frozen=True)
class Svm:
    """Minimizes |w|² / 2 + (b - prior_bias)² / (2 bias_rate) + cost * the squared hinge losses.

    A bias near -1 puts a row that shares no feature with the weights on the margin. So only rows
    that resemble a positive have a loss, and the weights are sparse.
    """

    cost: float = 1.0
    smallest_weight: float = 0.1
    seed: int = 0
    prior_bias: float = -1.0
    bias_rate: float = 0.1
    rounds: tuple[Round, ...] = ROUNDS
    refit_rounds: tuple[Round, ...] = REFIT_ROUNDS


@dataclass(frozen=True)
class Task:
    """Labels to learn. A *stage* is a mask of the rows that one model learns from."""

    x: sparse.csr_array  # (rows, features), scaled
    squared_lengths: np.ndarray  # (rows,)
    positives: sparse.csr_array  # (labels, rows)
    blanks: sparse.csr_array  # (labels, rows)
    stages: Sequence[np.ndarray]
    # Whether the last stage adds rows to the one before it, and so goes on from its solution.
    # Any other stage starts afresh, so that its held-out rows leave no trace.
    refits: bool = False


class Weights(NamedTuple):
    values: sparse.csr_array  # (labels, features), in no order within a label
    biases: np.ndarray  # (labels,) -inf for a label without a positive row


def fit_labels(svm: Svm, task: Task) -> list[Weights]:
    """Each stage's weights."""
    blocks = [[weights for weights, _ in block] for block in fit_blocks(svm, task)]
    return list(map(joined, zip(*blocks, strict=True)))


def joined(blocks: Sequence[Weights]) -> Weights:
    values, biases = zip(*blocks, strict=True)
    return Weights(sparse.vstack(values, format="csr"), np.concatenate(biases))


def fit_blocks(svm: Svm, task: Task) -> Iterator[list[tuple[Weights, Arrays]]]:
    """For each block of labels, each stage's weights and its last working set."""
    (size, width), labels = task.x.shape, task.positives.shape[0]
    hits = (min(BLOCK_LABELS, labels), size)
    scratch = (
        np.zeros(width, np.uint32),
        np.zeros(size, np.int64),
        np.empty(hits, np.uint32),
        np.empty(hits, np.uint8),
    )
    x, lengths = parts(task.x), fixed(task.squared_lengths, np.float32)
    settings = tuple(map(float, (svm.cost, svm.prior_bias, svm.bias_rate)))
    zeros, blanks = np.zeros(width, np.float32), parts(task.blanks)
    stages = [
        (np.flatnonzero(stage).astype(np.uint32), parts(within(task.positives, stage)))
        for stage in task.stages
    ]
    for start in range(0, labels, BLOCK_LABELS):
        block, results = slice(start, start + BLOCK_LABELS + 1), []
        for number, (rows, positives) in enumerate(stages):
            known = ((positives[0][block], positives[1]), (blanks[0][block], blanks[1]), scratch)
            counts = np.diff(positives[0][block]).astype(np.int64)
            goes_on = task.refits and 0 < number == len(stages) - 1
            if not goes_on:
                working, solution = _nothing_yet(len(counts))
            for floor, growth, tolerance in svm.refit_rounds if goes_on else svm.rounds:
                most, among = (growth * (counts + SPARE_ROWS)).astype(np.int64), rows
                if not growth:
                    among, solution = rows[:0], _nothing_yet(len(counts))[1]
                working = mine(x, among, solution, floor, most, working, *known)
                limits = (*settings, tolerance, float(svm.smallest_weight))
                solution = solve(x, lengths, working, counts, limits, svm.seed, zeros)
            starts, features, values, biases = solution
            matrix = sparse.csr_array((values, features, starts), (len(biases), width))
            results.append((Weights(matrix, biases), working))
        yield results


def _nothing_yet(labels: int) -> tuple[Arrays, Arrays]:
    """An empty working set and solution."""
    starts, values = np.zeros(labels + 1, np.int64), np.zeros(0, np.float32)
    solution = (starts, np.zeros(0, np.int32), values, np.zeros(labels, np.float32))
    return (starts, np.zeros(0, np.uint32), values), solution


def within(cells: sparse.csr_array, columns: np.ndarray) -> sparse.csr_array:
    """The cells that lie in the mask `columns`."""
    return with_entries(cells, columns[cells.indices])


def with_entries(matrix: sparse.csr_array, kept: np.ndarray) -> sparse.csr_array:
    starts = np.concatenate([[0], np.cumsum(kept)])[matrix.indptr].astype(matrix.indptr.dtype)
    return sparse.csr_array((matrix.data[kept], matrix.indices[kept], starts), matrix.shape)


def strongest(matrix: sparse.csr_array, most: np.ndarray) -> sparse.csr_array:
    """The `most` largest entries of each row, by magnitude."""
    lengths = np.diff(matrix.indptr)
    long = np.flatnonzero(lengths > most)
    rows = np.repeat(np.arange(len(long)), lengths[long])
    ranks = np.arange(len(rows)) - np.repeat(
        np.cumsum(lengths[long]) - lengths[long], lengths[long]
    )
    places = matrix.indptr[long][rows] + ranks
    # The bits of a positive float sort as it does, so one sort orders the entries of every row.
    keys = (rows << 32) - np.abs(matrix.data[places], dtype=np.float32).view(np.int32)
    kept = np.ones(matrix.nnz, bool)
    kept[places[np.argsort(keys)]] = ranks < most[long][rows]
    return with_entries(matrix, kept)
