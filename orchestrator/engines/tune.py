"""The trials of a sweep on Ray Tune.

A trial holds its cores and GPU share and fits its units in its own process. It waits for no other
task, so no number of CPUs or GPUs can deadlock a sweep.
"""

import logging
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from ray import tune
from ray.tune.logger import TBXLoggerCallback
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.engines.capacity import Amount
from labelfleet.orchestrator.engines.experiment import Config, Experiment, Result
from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.engines.ray_tasks import assigned_device, current_capacity
from labelfleet.workers.errors import UserError

log = logging.getLogger(__name__)

RESTARTS = 2  # of a trial whose process or node was lost
LOST = "Its process was lost on every attempt, as happens when memory runs out."
ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Ctrl-C must end the sweep, and not only the search
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # a failed trial has no score
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",  # a sweep resumes from its own records
    "RAY_AIR_NEW_OUTPUT": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


def run_trials(experiment: Experiment, gpus: float) -> None:
    need = current_capacity().need(experiment.trials, gpus * experiment.uses_gpu)
    log.info("Trials: %d on Ray Tune, with %s each.", experiment.trials, need)
    searcher = _Searcher(experiment, need)
    numbers = searcher.numbers
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, ENVIRONMENT))
        logger = logging.getLogger("ray.tune")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)  # the sweep reports failures, without tracebacks
        tune.run(
            tune.with_parameters(_Trainable, fit=experiment.trainable, cores=int(need.cpus)),
            name="sweep",
            storage_path=stack.enter_context(tempfile.TemporaryDirectory()),
            search_alg=searcher,
            scheduler=_asha(experiment) if experiment.early_stopping else None,
            callbacks=[TRACKERS[experiment.track](experiment.folder)] if experiment.track else [],
            num_samples=-1,
            max_concurrent_trials=experiment.trials + 1,
            resources_per_trial={"cpu": need.cpus, "gpu": need.gpus},
            reuse_actors=True,
            max_failures=RESTARTS,
            raise_on_failed_trial=False,
            trial_name_creator=lambda trial: f"trial-{numbers[trial.trial_id] + 1}",
            trial_dirname_creator=str,
            verbose=0,
        )


class _Trainable(tune.Trainable):
    """One process, for one trial after another. A step is an epoch, or a whole fit."""

    def setup(self, config: Config, **shared: Any) -> None:
        self.fit, self.cores = shared["fit"], shared["cores"]
        self.reset_config(config)

    def reset_config(self, new_config: Config) -> bool:
        try:
            engine = LocalEngine(None if assigned_device() == "cuda" else 0, self.cores)
            self.results = self.fit(new_config, engine)
        except UserError as error:  # raised from here, it would pass for a lost process
            self.results = iter([{"done": True, "error": str(error)}])
        return True

    def step(self) -> Result:
        return next(self.results)


class _Searcher(Searcher):
    """Suggests a trial only when there is room, so that a time budget and Optuna see results."""

    def __init__(self, experiment: Experiment, need: Amount) -> None:
        super().__init__(metric="score", mode="max")
        self.experiment, self.need, self.running = experiment, need, 0
        self.numbers: dict[str, int] = {}

    def suggest(self, trial_id: str) -> Any:
        capacity = current_capacity()  # trials that wait are what makes an autoscaler add nodes
        if self.running >= max(1, capacity.slots(self.need)) * (2 if capacity.promised else 1):
            return None
        if not (suggestion := self.experiment.suggest()):
            return Searcher.FINISHED
        self.running += 1
        self.numbers[trial_id], config = suggestion
        return config

    def on_trial_result(self, trial_id: str, result: Result) -> None:
        self.experiment.report(self.numbers[trial_id], result)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self.running -= 1
        self.on_trial_result(trial_id, {"done": True, "error": LOST} if error else result)

    def save(self, checkpoint_path: str) -> None:
        """Nothing: `Tuner.restore` would unpickle it."""


def _asha(experiment: Experiment) -> ASHAScheduler:
    """The best third goes on after 3, 9, 27... epochs. Results without an epoch stop nothing."""
    asha = ASHAScheduler(
        "epoch", "score", "max", 10**6, grace_period=3, reduction_factor=3, stop_last_trials=False
    )
    for number, curve in enumerate(experiment.earlier_curves):
        trial: Any = SimpleNamespace(trial_id=f"earlier-{number}")
        asha.on_trial_add(trial, trial)
        for epoch, score in enumerate(curve, 1):
            asha.on_trial_result(trial, trial, {"epoch": epoch, "score": score})
    return asha


def optuna_search(distributions: dict[str, Any], seed: int) -> Any:
    import optuna
    from ray.tune.search.optuna import OptunaSearch

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    # It learns through `add_evaluated_point` alone, so its open suggestions must not count.
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=5, constant_liar=False)
    return OptunaSearch(distributions, "score", "max", sampler=sampler)


def _tensorboard(folder: str) -> tune.Callback:
    class Callback(TBXLoggerCallback):
        def log_trial_end(self, trial: Any, failed: bool = False) -> None:
            """Tune would copy the events out of Ray's temporary folder only with its pickles."""
            super().log_trial_end(trial, failed)
            for file in Path(trial.local_path).glob("events.*"):
                location = storage.join(folder, "tensorboard", str(trial), file.name)
                storage.write_bytes(location, file.read_bytes())

    return Callback()


def _mlflow(folder: str) -> tune.Callback:
    from ray.air.integrations.mlflow import MLflowLoggerCallback

    class Callback(MLflowLoggerCallback):
        def log_trial_end(self, trial: Any, failed: bool = False) -> None:
            super().log_trial_end(trial, failed or "error" in trial.last_result)

    uri = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{folder}/mlflow.db"
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or os.path.basename(folder)
    return Callback(uri, experiment_name=name)


TRACKERS = {"tensorboard": _tensorboard, "mlflow": _mlflow}
