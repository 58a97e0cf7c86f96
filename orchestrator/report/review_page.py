"""The page of doubtful labels."""

import os
from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from labelfleet.orchestrator.data.dataset import Dataset
from labelfleet.orchestrator.report.names import Names
from labelfleet.orchestrator.report.page import render
from labelfleet.orchestrator.report.pictures import thumbnails
from labelfleet.orchestrator.scoring.label_errors import Suspects
from labelfleet.workers.targets import Targets

MOST_CARDS = 500
MOST_COPIED_IMAGES, MOST_COPIES = 50, 4
MOST_LABELS = 12


@dataclass(frozen=True)
class Card:
    row: int
    output: int
    given: bool
    score: float
    likelier: tuple[int, float] | None  # for a class, its target's best other class and its score


def render_review(
    data: Dataset,
    truth: Targets,
    scores: sparse.csr_array,
    suspects: Suspects,
    copies: list[np.ndarray],
    names: Names,
) -> str:
    def likelier(row: int, output: int) -> tuple[int, float] | None:
        own, owners = scores[[row]], truth.schema.owners
        rivals = own.data * (owners[own.indices] == owners[output]) * (own.indices != output)
        return (own.indices[rivals.argmax()], rivals.max()) if rivals.any() else None

    first = (values[:MOST_CARDS].tolist() for values in vars(suspects).values())
    cards = [
        Card(row, output, given, score, likelier(row, output))
        for row, output, given, score in zip(*first, strict=True)
    ]
    shown = [_differing(rows.tolist(), truth) for rows in copies[:MOST_COPIED_IMAGES]]
    rows = {card.row for card in cards}.union(*shown)
    counts = Counter(card.output for card in cards)
    return render(
        "review.html",
        title=f"Review of {os.path.basename(data.source)}",
        rows=len(data),
        doubted=len(suspects.rows),
        cards=cards,
        choices=sorted((names.output(output), output, n) for output, n in counts.items()),
        copies=shown,
        copied=len(copies),
        names=names,
        ids=data.ids,
        labels={row: truth.positives[[row]].indices for row in rows},
        most_labels=MOST_LABELS,
        pictures=thumbnails(data.images, rows),
    )


def _differing(rows: list[int], truth: Targets) -> list[int]:
    """One row for each set of labels."""
    by_labels = {tuple(truth.positives[[row]].indices): row for row in reversed(rows)}
    return sorted(by_labels.values())[:MOST_COPIES]
