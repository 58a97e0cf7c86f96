"""The driver's record of a sweep's trials: one file each, from which a sweep resumes."""

import json
import logging
import math
import re
import time
from contextlib import suppress
from dataclasses import asdict

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.engines.experiment import Config, Result
from labelfleet.orchestrator.runs.leaderboard import Trial
from labelfleet.orchestrator.workflows.sweeps.search import Search

log = logging.getLogger(__name__)

TRIALS = "trials"
TRIAL_FILE = re.compile(rf"([0-9a-f]{{32}})-\d+\.json(\.\w+\{storage.PARTIAL_SUFFIX})?")


class Study:
    """`name` is a fingerprint of the data and settings, and starts each file's name."""

    def __init__(self, search: Search, time_budget: float | None, folder: str, name: str) -> None:
        self.search, self.folder, self.name = search, storage.join(folder, TRIALS), name
        self.time_budget, self.deadline = time_budget or math.inf, math.inf
        self.trials: dict[int, Trial] = {}
        self.others = 0  # trials of other data or settings
        for file in storage.list_files(self.folder):
            with suppress(ValueError, TypeError, KeyError):  # damaged, so the trial runs again
                record = json.loads(storage.read_bytes(storage.join(self.folder, file)))
                if record["status"] == "failed":  # perhaps the machine's fault, so it runs again
                    continue
                if not file.startswith(name):
                    self.others += 1
                elif record["number"] < search.count:
                    self.trials[record["number"]] = Trial(**record)
        self.waiting = [number for number in range(search.count) if number not in self.trials]
        if self.trials:
            log.info("Resuming: %d of %d trials are done.", len(self.trials), search.count)

    def suggest(self) -> tuple[int, Config] | None:
        if self.waiting and time.monotonic() > self.deadline:
            log.info("The time budget is spent; no more trials start.")
            return None
        self.deadline = min(self.deadline, time.monotonic() + self.time_budget)
        if not self.waiting:
            return None
        number = self.waiting.pop(0)
        if (point := self.search.point(number, self.trials.values())) is None:
            return None
        self.trials[number] = Trial(number, point, self.search.base.changes(point))
        return number, point

    def report(self, number: int, result: Result) -> None:
        trial = self.trials[number]
        if "epoch" in result:  # a trial whose node was lost starts again from the first
            trial.curve[result["epoch"] - 1 :] = [result["score"]]
        if not result.get("done"):
            return
        trial.score, trial.reported = result.get("score"), result.get("reported")
        trial.seconds, trial.process = result.get("seconds", 0.0), result.get("process")
        trial.error = result.get("error", "")
        trial.status = "failed" if trial.error else "stopped" if "epoch" in result else "finished"
        location = storage.join(self.folder, f"{self.name}-{number}.json")
        storage.write_text(location, json.dumps(asdict(trial)))
        done = sum(one.status != "running" for one in self.trials.values())
        outcome = trial.error or f"{trial.score:.4f}"
        log.info("[%d/%d] %s: %s, %s", done, self.search.count, trial.name, trial.state, outcome)

    def ranking(self) -> list[Trial]:
        """Whole fits first, since a stopped trial's score is not comparable; failures last."""

        def key(trial: Trial) -> tuple[float, float, int]:
            epochs = {"finished": math.inf, "stopped": len(trial.curve)}.get(trial.status, 0)
            return epochs, trial.score or 0, -trial.number

        return sorted(self.trials.values(), key=key, reverse=True)

    def delete_others(self) -> None:
        for file in storage.list_files(self.folder):
            if (own := TRIAL_FILE.fullmatch(file)) and (own[1] != self.name or own[2]):
                storage.delete(storage.join(self.folder, file))
