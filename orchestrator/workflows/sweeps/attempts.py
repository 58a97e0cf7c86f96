"""What a trial does: fit its recipe in its own process, a few epochs at first and then whole."""

import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from labelfleet.orchestrator.config.loading import vary
from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.engines import progress
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.pipeline.assessment import assess, in_scope
from labelfleet.orchestrator.pipeline.fitting import fit_problem
from labelfleet.orchestrator.workflows.sweeps.bench import Bench
from labelfleet.workers.errors import UserError


@dataclass(frozen=True)
class Order:
    number: int
    recipe: Recipe
    rungs: tuple[int, ...]  # the epochs of each short fit


@dataclass(frozen=True)
class Outcome:
    rung: int = 0
    epochs: int | None = None  # None for the whole fit
    score: float | None = None  # None if it failed
    reported: float | None = None
    error: str = ""
    seconds: float = 0.0
    process: int | None = None


def attempts(order: Order, bench: Bench, engine: Engine) -> Iterator[Outcome]:
    """The next fit starts only when its outcome is asked for."""
    for rung, epochs in enumerate((*order.rungs, None)):
        start, score, reported, error = time.monotonic(), None, None, ""
        recipe = vary(order.recipe, {"head.epochs": epochs} if epochs else {})
        try:
            with _quietly():
                score, reported = _measure(recipe, bench, engine)
        except Exception as failure:  # one recipe's failure must not end the others
            kind = "" if isinstance(failure, UserError) else f"{type(failure).__name__}: "
            error = kind + " ".join(str(failure).split())
        seconds = time.monotonic() - start
        yield Outcome(rung, epochs, score, reported, error, seconds, os.getpid())


def _measure(recipe: Recipe, bench: Bench, engine: Engine) -> tuple[float, float]:
    """The metric on the tuning rows, and on the reported rows."""
    problem = bench.problem
    fitted = fit_problem(
        problem, bench.features_of(recipe), recipe, engine, split=bench.trial_split
    )
    held = fitted.held_out
    assert held is not None
    # Labels that the recipe leaves out count as missed, or leaving out hard ones would win.
    truth = in_scope(problem.targets.take(held.rows), fitted.schema, recipe)
    score, reported = (
        assess(fitted, [held.scores[rows]].copy, truth.take(rows)).metrics[bench.metric]
        for rows in (~held.reported, held.reported)
    )
    if not math.isfinite(held.scores.sum()):
        raise UserError("Training diverged: its scores are not numbers.")
    return score, reported


@contextmanager
def _quietly() -> Iterator[None]:
    """A sweep says one line about a trial. The winner's warnings come when it is fitted again."""
    logger = logging.getLogger("labelfleet")
    level, display = logger.level, progress.display.set(lambda *_: nullcontext(lambda _: None))
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
        progress.display.reset(display)
