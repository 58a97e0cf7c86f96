"""What an engine needs to run the trials of a sweep."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

log = logging.getLogger(__name__)

Config = dict[str, Any]  # flat, as in {"head.loss": "bce"}
# After an epoch: `epoch` and `score`. At the end: `done`, and `score` or `error`.
Result = dict[str, Any]


@dataclass(frozen=True)
class Experiment:
    trainable: Callable[[Config, Any], Iterator[Result]]  # it is given an engine for its tasks
    suggest: Callable[[], tuple[int, Config] | None]  # the next trial's number and config
    report: Callable[[int, Result], None]  # takes every result of a trial
    trials: int  # at most
    uses_gpu: bool
    early_stopping: bool
    earlier_curves: Sequence[Sequence[float]]  # scores by epoch, from before an interruption
    track: str | None
    folder: str  # where a tracker writes

    def run_in_turn(self, engine: Any) -> None:
        """Fit each trial whole, in this process."""
        log.info("Trials: %d on the local engine, one at a time.", self.trials)
        for number, config in iter(self.suggest, None):
            for result in self.trainable(config, engine):
                self.report(number, result)
