"""What the workers are given, and what they tell the driver. Light to import."""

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
class Assignment:
    name: str
    weights: Mapping[str, np.ndarray]
    preprocessing: Preprocessing
    schedule: Schedule
    pictures: Features  # shards from `decode_shard`
    targets: Targets
    watched: np.ndarray  # (rows,) True for rows that are not learned from, and choose the epoch
    judge: Callable[[np.ndarray], float]  # the watched rows' scores to a metric; higher is better


@dataclass(frozen=True)
class Started:
    epochs_done: int


@dataclass(frozen=True)
class Advanced:
    rows: int


@dataclass(frozen=True)
class Checkpoint:
    state: Model  # all that resuming needs; its info holds `history` and `best_epoch`


@dataclass(frozen=True)
class Finished:
    digest: str  # of one worker's last weights


@dataclass(frozen=True)
class Refused:
    message: str  # of a UserError, which starting again would not mend


Event = Started | Advanced | Checkpoint | Finished | Refused
Notify = Callable[[Event], Any]


def under(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {k.removeprefix(prefix): one for k, one in arrays.items() if k.startswith(prefix)}
