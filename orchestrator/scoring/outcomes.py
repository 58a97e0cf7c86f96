"""What an evaluation keeps of each row, for intervals, reports and comparisons."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from labelfleet.orchestrator.scoring.cells import at
from labelfleet.orchestrator.scoring.counts import Counts, known_cells
from labelfleet.workers.features import Matrix
from labelfleet.workers.targets import Targets

# A cell leads if it has this score, and is among so many cells a row, on average, of its block.
LOWEST_LEADING_SCORE, LEADING_CELLS_A_ROW = 0.01, 32


@dataclass(frozen=True)
class Outcomes:
    """The matrices are canonical, (rows, outputs), and hold no blank cells."""

    truth: Targets
    scores: sparse.csr_array  # of the true, the decided and the leading cells; others count as 0
    decisions: sparse.csr_array
    counts: Counts
    by_row: dict[str, np.ndarray]  # as `ranking.row_rankings` gives them
    # For each true cell, the false cells of its label that score higher. A tie counts half.
    false_above: np.ndarray


def notable_scores(
    scores: Matrix, decisions: sparse.csr_array, targets: Targets
) -> sparse.csr_array:
    """A block's part of `Outcomes.scores`. `decisions` holds no blank cells."""
    leading = known_cells(sparse.csr_array(scores >= LOWEST_LEADING_SCORE), targets)
    if (excess := leading.nnz - LEADING_CELLS_A_ROW * len(targets)) > 0:
        leading.data[np.argpartition(at(scores, *leading.nonzero()), excess)[:excess]] = False
    kept = (leading + decisions + targets.positives).astype(np.float32)
    kept.data = at(scores, *kept.nonzero()).astype(np.float32)
    return kept
