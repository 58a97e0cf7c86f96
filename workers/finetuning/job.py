"""What the workers are given, and how they report. Light to import."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from labelfleet.workers.features import Features
from labelfleet.workers.targets import Targets
from labelfleet.workers.units import Model
from labelfleet.workers.vision.preprocessing import Preprocessing

# A checkpoint's arrays are named by one of these and a key.
CURRENT, BEST, OPTIMIZER = "current/", "best/", "optimizer/"
# Takes metrics and, after an epoch, a checkpoint. Every worker must call it equally often.
Report = Callable[[dict[str, Any], Model | None], None]


@dataclass(frozen=True)
class Schedule:
    blocks: str
    epochs: int
    batch_size: int  # of all workers together
    learning_rate: float | None
    augment: str
    loss: str
    precision: str
    seed: int


@dataclass(frozen=True)
class FinetuneJob:
    name: str
    weights: Mapping[str, np.ndarray]
    preprocessing: Preprocessing
    schedule: Schedule
    pictures: Features  # each row is a (height, width, 3) uint8 array
    targets: Targets
    validation: np.ndarray  # (rows,) True for rows that are not learned from, and choose the epoch
    metric: Callable[[np.ndarray], float]  # of the validation rows' scores; higher is better


def under(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {k.removeprefix(prefix): one for k, one in arrays.items() if k.startswith(prefix)}
