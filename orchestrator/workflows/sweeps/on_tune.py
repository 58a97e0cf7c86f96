"""A study's trials on Ray Tune.

A trial holds its cores and GPU share and fits its units in its own process. It waits for no other
task, so no number of CPUs or GPUs can deadlock a sweep.
"""

import logging
import math
import os
import tempfile
import time
from contextlib import ExitStack
from dataclasses import asdict, fields
from typing import Any
from unittest import mock

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from labelfleet.orchestrator.engines.capacity import Amount
from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.engines.on_ray import (
    RayEngine,
)
from labelfleet.orchestrator.engines.ray_tasks import SECONDS_BETWEEN_LOOKS, current_capacity
from labelfleet.orchestrator.workflows.sweeps.attempts import Outcome, attempts
from labelfleet.orchestrator.workflows.sweeps.bench import Bench
from labelfleet.orchestrator.workflows.sweeps.study import Study

log = logging.getLogger(__name__)

RESTARTS = 2  # of a trial whose process or node was lost
# The study keeps its own records, and Ctrl-C must end the sweep and not only the search.
TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
    "RAY_AIR_NEW_OUTPUT": "0",
}


class _Trainable(tune.Trainable):
    """One process, for one trial after another. A step is one fit."""

    def setup(self, config: dict[str, Any], **shared: Any) -> None:
        self.bench = shared["bench"]
        # A process that was given no GPU still sees them all.
        self.engine = LocalEngine(None if ray.get_gpu_ids() else 0, shared["cores"])
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.attempts = attempts(new_config["order"], self.bench, self.engine)
        return True

    def step(self) -> dict[str, Any]:
        return {"outcome": asdict(next(self.attempts))}


class _Orders(Searcher):
    """Gives out a trial only when there is room, so that a time budget and Optuna see results."""

    def __init__(self, study: Study, need: Amount) -> None:
        super().__init__(metric="outcome/score", mode="max")
        self.orders, self.need = study.orders(), need
        self.running = self.room = 0
        self.looked = -math.inf

    def suggest(self, trial_id: str) -> Any:
        if time.monotonic() - self.looked >= SECONDS_BETWEEN_LOOKS:
            capacity, self.looked = current_capacity(), time.monotonic()
            # Trials that wait are what makes an autoscaler add nodes.
            self.room = max(1, capacity.slots(self.need)) * (2 if capacity.promised else 1)
        if self.running >= self.room:
            return None
        if (order := next(self.orders, None)) is None:
            return Searcher.FINISHED
        self.running += 1
        return {"order": order}

    def on_trial_complete(self, *arguments: Any, **keywords: Any) -> None:
        self.running -= 1

    def save(self, checkpoint_path: str) -> None:
        """A sweep resumes from its journal, not from Tune's pickles."""


class _Verdicts(FIFOScheduler):
    def __init__(self, study: Study) -> None:
        super().__init__()
        self.study = study

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        own = {field.name: result[f"outcome/{field.name}"] for field in fields(Outcome)}
        goes_on = self.study.report(trial.config["order"].number, Outcome(**own))
        return self.CONTINUE if goes_on else self.STOP

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        error = "Its process was lost on every attempt, as happens when memory runs out."
        self.study.report(trial.config["order"].number, Outcome(error=error))


def run_on_tune(study: Study, bench: Bench, engine: RayEngine, uses_gpu: bool) -> None:
    need = current_capacity().need(study.left, engine.gpus_per_task * uses_gpu)
    log.info("Trials: %d on Ray Tune, with %s each.", study.left, need)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, TUNE_SETTINGS))
        logger = logging.getLogger("ray.tune")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)  # the study reports failures, without tracebacks
        tune.run(
            tune.with_parameters(_Trainable, bench=bench, cores=int(need.cpus)),
            name="sweep",
            storage_path=stack.enter_context(tempfile.TemporaryDirectory()),
            search_alg=_Orders(study, need),
            scheduler=_Verdicts(study),
            num_samples=-1,
            max_concurrent_trials=study.left + 1,
            resources_per_trial={"cpu": need.cpus, "gpu": need.gpus},
            reuse_actors=True,
            max_failures=RESTARTS,
            raise_on_failed_trial=False,
            trial_dirname_creator=lambda trial: trial.trial_id,
            verbose=0,
        )
