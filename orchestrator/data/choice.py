"""The one place that decides between readings of a file: a clear winner, or a question."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

from labelfleet.workers.errors import UserError


class Evidence(IntEnum):
    WEAK = 1  # the reading is possible
    FAIR = 2  # the values or their place suggest it
    STRONG = 3  # a name says so, or the values leave little doubt


@dataclass(frozen=True)
class Candidate[T]:
    value: T
    evidence: Evidence
    flags: str  # what a user types to get this reading
    reason: str


def choose[T](question: str, candidates: Iterable[Candidate[T]]) -> T | None:
    """The reading with the strongest evidence, if no other is as strong; None if there is none."""
    candidates = list(candidates)
    best = max((candidate.evidence for candidate in candidates), default=None)
    tied: list[Candidate[T]] = []
    for candidate in candidates:
        if candidate.evidence == best and all(candidate.value != other.value for other in tied):
            tied.append(candidate)
    if len(tied) > 1:
        lines = [f"\n  {candidate.flags}    ({candidate.reason})" for candidate in tied[:10]]
        raise UserError(f"{question} Give one of these:", *lines)
    return tied[0].value if tied else None
