"""The record of a trial, and the files from which a sweep resumes."""

import json
import re
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from labelfleet.orchestrator import storage

TRIALS = "trials"
TRIAL_FILE = re.compile(rf"([0-9a-f]{{32}})-\d+\.json(\.\w+\{storage.PARTIAL_SUFFIX})?")


@dataclass
class Trial:
    number: int
    point: dict[str, Any]  # as it was drawn; empty for the `default` recipe
    changes: dict[str, Any]  # the part of it that has an effect
    status: Literal["running", "finished", "stopped", "failed"] = "running"
    score: float | None = None  # on the tuning rows, which rank the trials
    reported: float | None = None  # on the rows that choose nothing; only if it finished
    rungs: list[float] = field(default_factory=list)  # the score after each short fit
    epochs: int | None = None  # of the fit that gave `score`, if that was a short one
    seconds: float = 0.0
    process: int | None = None
    error: str = ""

    @property
    def state(self) -> str:
        return f"stopped at epoch {self.epochs}" if self.status == "stopped" else self.status

    @property
    def name(self) -> str:
        if not self.point:
            return "the default recipe"
        return " ".join(f"{key}={shown(value)}" for key, value in self.changes.items())


def shown(value: Any) -> str:
    """As `--set` would take it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class Journal:
    """One file a trial, written as it ends. `study` is a fingerprint of the data and settings."""

    def __init__(self, folder: str, study: str) -> None:
        self.folder, self.study = storage.join(folder, TRIALS), study

    def save(self, trial: Trial) -> None:
        location = storage.join(self.folder, f"{self.study}-{trial.number}.json")
        storage.write_bytes(location, json.dumps(asdict(trial)).encode())

    def load(self) -> dict[int, Trial]:
        trials = {}
        for name in storage.list_files(self.folder):
            if name.startswith(self.study) and name.endswith(".json"):
                try:
                    trial = Trial(**json.loads(storage.read_bytes(storage.join(self.folder, name))))
                except (ValueError, TypeError):  # damaged, so the trial runs again
                    continue
                trials[trial.number] = trial
        return trials

    def drop_other_studies(self) -> None:
        for name in storage.list_files(self.folder):
            if (own := TRIAL_FILE.fullmatch(name)) and (own[1] != self.study or own[2]):
                storage.delete(storage.join(self.folder, name))
