"""What a base model must do to serve as the links of a chain."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from labelfleet.workers.features import Matrix
from labelfleet.workers.targets import UNKNOWN, Targets
from labelfleet.workers.units import Job, Model, TrainingData, deal_folds

# (link, earlier choices (paths, earlier outputs), the block's row of each path or None for one
# path a row) -> (paths, the link's outputs) probabilities
LinkScorer = Callable[[int, np.ndarray, np.ndarray | None], np.ndarray]


class LinkTargets:
    """Each link's target, held as the rows that have each tag or class."""

    def __init__(self, targets: Targets) -> None:
        self.schema, self.n_rows = targets.schema, len(targets)
        self.members = _rows_by_column(targets.positives)  # of each output
        self.blanks = _rows_by_column(targets.unknown)  # of each link

    def copy(self) -> "LinkTargets":
        twin = copy.copy(self)
        twin.members, twin.blanks = list(self.members), list(self.blanks)
        return twin

    def outputs(self, link: int) -> range:
        return range(self.schema.offsets[link], self.schema.offsets[link + 1])

    def codes(self, link: int) -> np.ndarray:
        """(rows,) class numbers: 0 or 1 for a tag, and UNKNOWN for a blank."""
        codes = np.zeros(self.n_rows, np.int32)
        for code, output in enumerate(self.outputs(link), start=self.schema.is_tags):
            codes[self.members[output]] = code
        codes[self.blanks[link]] = UNKNOWN
        return codes

    def counts(self, link: int) -> np.ndarray:
        """(classes,) rows of each class; a tag's are absent and present."""
        counts = [len(self.members[output]) for output in self.outputs(link)]
        absent = self.n_rows - len(self.blanks[link]) - counts[0]
        return np.array([absent, *counts] if self.schema.is_tags else counts)

    def set(self, link: int, codes: np.ndarray) -> None:
        for code, output in enumerate(self.outputs(link), start=self.schema.is_tags):
            self.members[output] = np.flatnonzero(codes == code)
        self.blanks[link] = np.flatnonzero(codes == UNKNOWN)

    def dense(self, outputs: Sequence[int]) -> np.ndarray:
        """(rows, len(outputs)) float32 indicators."""
        return indicators([self.members[output] for output in outputs], self.n_rows)

    def leading(self, count: int) -> sparse.csc_array:
        """(rows, count) float32 indicators of the first outputs."""
        members = self.members[:count]
        rows = np.concatenate([np.zeros(0, np.int32), *members], dtype=np.int32)
        starts = np.cumsum([0, *map(len, members)], dtype=np.int32)
        return sparse.csc_array(
            (np.ones(len(rows), np.float32), rows, starts), shape=(self.n_rows, count)
        )


def indicators(members: Sequence[np.ndarray], n_rows: int) -> np.ndarray:
    matrix = np.zeros((n_rows, len(members)), np.float32)
    for column, rows in enumerate(members):
        matrix[rows, column] = 1
    return matrix


def _rows_by_column(matrix: sparse.csr_array) -> list[np.ndarray]:
    columns = matrix.tocsc()
    return [
        columns.indices[columns.indptr[c] : columns.indptr[c + 1]] for c in range(matrix.shape[1])
    ]


@dataclass(frozen=True)
class ChainData:
    """All that the links of one unit learn from."""

    job: Job
    rows: np.ndarray
    read: Callable[[np.ndarray], Matrix]  # the unit's features of some rows
    labels: LinkTargets  # of `rows`, in the links' order
    feed: str = "none"  # what links read of earlier links: true_labels, predictions, out_of_fold
    folds: int = 3  # for out_of_fold
    earlier: Model | None = None  # the same unit, fitted on a fold

    def visible(self, link: int) -> int:
        """How many outputs of earlier links the link reads."""
        return 0 if self.feed == "none" else int(self.labels.schema.offsets[link])

    def passes_predictions(self, link: int) -> bool:
        """Whether later links read any of this link's predictions."""
        if self.feed == "none" or link == len(self.labels.blanks) - 1:
            return False
        return self.feed != "true_labels" or len(self.labels.blanks[link]) > 0

    def passed_on(self, link: int, predicted: np.ndarray) -> np.ndarray:
        if self.feed != "true_labels":
            return predicted
        given = self.labels.codes(link)
        return np.where(given == UNKNOWN, predicted, given)


class Trainer(ABC):
    """Fits the links of one chain, first to last."""

    def __init__(self, chain: ChainData) -> None:
        self.chain, self.schema = chain, chain.labels.schema
        self.inputs = chain.labels.copy()  # rewritten wherever predictions are passed on

    def train(self) -> Model:
        chain, links = self.chain, []
        for link in range(len(self.schema.names)):
            links.append(self.fit(link))
            if not chain.passes_predictions(link):
                continue
            if chain.feed == "out_of_fold":
                self.inputs.set(link, self._out_of_fold(link))
            else:
                self.inputs.set(link, chain.passed_on(link, self.predict(link, links[-1])))
        return self.finish(links)

    @abstractmethod
    def fit(self, link: int, held_out: np.ndarray | None = None) -> Any:
        """A link that has learned from the known rows, except those of the mask `held_out`."""

    @abstractmethod
    def predict(self, link: int, fitted: Any) -> np.ndarray:
        """(rows,) the class that `fitted` gives each of the training rows."""

    @abstractmethod
    def finish(self, links: list[Any]) -> Model: ...

    def _out_of_fold(self, link: int) -> np.ndarray:
        job = self.chain.job
        folds = deal_folds(job.data.split.group[self.chain.rows], self.chain.folds, job.unit.seed)
        codes = np.zeros(len(folds), np.int32)
        for fold in np.unique(folds):
            held_out = folds == fold
            codes[held_out] = self.predict(link, self.fit(link, held_out))[held_out]
        return codes


class Base(ABC):
    """A kind of classifier. Subclasses are frozen dataclasses of plain settings."""

    uses_gpu = False

    def prepare(
        self, data: TrainingData, read: Callable[[np.ndarray], Matrix], warm: bool, device: str
    ) -> dict[str, Any]:
        """`Shared.scratch`. `warm` says that enough chains follow to repay a common start."""
        return {}

    @abstractmethod
    def trainer(self, chain: ChainData) -> Trainer: ...


def choose(scores: np.ndarray, is_tag: bool) -> np.ndarray:
    """(rows,) the class that one link's probabilities favour."""
    return (scores[:, 0] > 0.5).astype(np.int32) if is_tag else scores.argmax(axis=1)


def favour(scores: np.ndarray, codes: np.ndarray, is_tag: bool, firm: bool = False) -> np.ndarray:
    """One link's probabilities, moved just far enough that they favour `codes`.

    `firm` moves them half way to certainty first, so that the choice also survives a threshold
    that is not exactly 0.5.
    """
    margin = 1e-4
    if is_tag:
        present = codes[:, None] == 1
        scores = (scores + present) / 2 if firm else scores
        moved = np.where(present, 0.5 + margin, 0.5 - margin)
        return np.where((scores.astype(np.float32) > 0.5) == present, scores, moved)
    scores = scores.astype(np.float32)
    wrong = np.flatnonzero(scores.argmax(axis=1) != codes)
    scores[wrong, codes[wrong]] = scores[wrong].max(axis=1) + margin
    scores[wrong] /= scores[wrong].sum(axis=1, keepdims=True)
    return scores
