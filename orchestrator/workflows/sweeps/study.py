"""The driver's side of a sweep, on any engine: what to try next, and which trials to stop."""

import logging
import math
import time
from collections.abc import Iterator

import numpy as np

from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.methods.table import method_of
from labelfleet.orchestrator.workflows.sweeps.attempts import Order, Outcome
from labelfleet.orchestrator.workflows.sweeps.search import Search, SearchOptions
from labelfleet.orchestrator.workflows.sweeps.trials import Journal, Trial

log = logging.getLogger(__name__)

FIRST_RUNG_EPOCHS = 3
REDUCTION = 3  # one trial in so many passes a rung, and the next rung is so many times as long
# Each fit starts afresh, so a short one must be much shorter than the whole to be worth it.
SHORTER_BY = 4


def rung_epochs(recipe: Recipe) -> tuple[int, ...]:
    """The short fits of a recipe. Only neural heads have any; other models are fitted whole."""
    if not method_of(recipe).has_epochs:
        return ()
    rungs = (FIRST_RUNG_EPOCHS * REDUCTION**power for power in range(10))
    return tuple(epochs for epochs in rungs if epochs * SHORTER_BY <= recipe.head.epochs)


def passes(score: float, rivals: list[float]) -> bool:
    """Asynchronous successive halving: is `score` in the best third of those at its rung so far?"""
    return not rivals or bool(score >= np.quantile(rivals, 1 - 1 / REDUCTION))


class Study:
    def __init__(self, search: Search, options: SearchOptions, journal: Journal) -> None:
        self.search, self.options, self.journal = search, options, journal
        # A failure may have been the machine's, so such a trial runs again.
        self.trials = {
            number: trial
            for number, trial in journal.load().items()
            if number < search.count and trial.status != "failed"
        }
        self.left = search.count - len(self.trials)
        if self.trials:
            log.info("Resuming: %d of %d trials are done.", len(self.trials), search.count)

    def orders(self) -> Iterator[Order]:
        """Take each one only when it can start, so that it profits from the results so far."""
        deadline = math.inf
        for number in range(self.search.count):
            if number in self.trials:
                continue
            if time.monotonic() > deadline:
                log.info("The time budget is spent; no more trials start.")
                return
            deadline = min(deadline, time.monotonic() + (self.options.time_budget or math.inf))
            if not (candidate := self.search.candidate(number, self.trials.values())):
                return
            self.trials[number] = Trial(number, candidate.point, candidate.changes)
            rungs = rung_epochs(candidate.recipe) if self.options.early_stopping else ()
            yield Order(number, candidate.recipe, rungs)

    def report(self, number: int, outcome: Outcome) -> bool:
        """Take the outcome of one fit; whether the trial goes on to its next."""
        trial = self.trials[number]
        trial.seconds += outcome.seconds
        trial.score, trial.epochs, trial.process = outcome.score, outcome.epochs, outcome.process
        if outcome.score is None:
            trial.status, trial.error = "failed", outcome.error
        elif outcome.epochs is None:
            trial.status, trial.reported = "finished", outcome.reported
        else:
            rung = outcome.rung
            del trial.rungs[rung:]  # a trial whose node was lost starts again
            rivals = [one.rungs[rung] for one in self.trials.values() if len(one.rungs) > rung]
            trial.rungs.append(outcome.score)
            if passes(outcome.score, rivals):
                return True
            trial.status = "stopped"
        self.journal.save(trial)
        done = sum(one.status != "running" for one in self.trials.values())
        result = trial.error or f"{trial.score:.4f}"
        log.info("[%d/%d] %s: %s, %s", done, self.search.count, trial.name, trial.state, result)
        return False

    def ranking(self) -> list[Trial]:
        """Whole fits first, since a short fit's score is not comparable; failures last."""

        def merit(trial: Trial) -> tuple[float, float, int]:
            effort = {"finished": math.inf, "stopped": len(trial.rungs)}.get(trial.status, 0)
            return effort, trial.score or 0, -trial.number

        return sorted(self.trials.values(), key=merit, reverse=True)
