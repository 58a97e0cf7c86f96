"""What a method hands to the dispatcher."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from workers.units import Learner, Unit

Merge = Literal["indicator", "average", "majority", "vote"]


@dataclass(frozen=True)
class Plan:
    learner: Learner
    units: list[Unit]
    merge: Merge
    pack: int = 1  # units in one task


def unit_seed(seed: int, index: int) -> int:
    """Seeds come from the unit, never from timing, so that engines and retries agree."""
    return int(np.random.SeedSequence([seed, index]).generate_state(1)[0] >> 1)
