"""A finished sweep, and its trials as a table."""

import csv
import io
from dataclasses import asdict, dataclass
from typing import Any

from labelfleet.orchestrator.data.cells import safe_cell
from labelfleet.orchestrator.runs.run import StoredRun
from labelfleet.orchestrator.workflows.sweeps.trials import Trial, shown


@dataclass(frozen=True)
class Leaderboard:
    metric: str
    keys: list[str]  # the swept ones
    trials: list[Trial]  # best first

    @property
    def failures(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status == "failed"]

    @property
    def has_reference(self) -> bool:
        return any(not trial.point for trial in self.trials)

    def table(self) -> tuple[list[str], list[list[str]]]:
        """Headers and rows. The first `len(headers) - 3` columns describe, the rest measure."""
        named = ["recipe"] * self.has_reference
        figures = [f"tuning_{self.metric}", f"reported_{self.metric}", "seconds"]
        rows = [
            [
                str(rank),
                *(["" if trial.point else "default"] * self.has_reference),
                *(shown(trial.changes.get(key, "")) for key in self.keys),
                trial.state,
                *("" if one is None else f"{one:.4f}" for one in (trial.score, trial.reported)),
                f"{trial.seconds:.1f}",
            ]
            for rank, trial in enumerate(self.trials, 1)
        ]
        return ["rank", *named, *self.keys, "status", *figures], rows

    def to_csv(self) -> str:
        headers, rows = self.table()
        errors = ["error", *(trial.error for trial in self.trials)]
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            map(safe_cell, [*row, error])
            for row, error in zip([headers, *rows], errors, strict=True)
        )
        return text.getvalue()


@dataclass(frozen=True)
class Sweep:
    folder: str
    leaderboard: Leaderboard
    best: StoredRun
    tuning_rows: int
    seconds: float

    def to_json(self) -> dict[str, Any]:
        board = self.leaderboard
        return {
            "run": self.best.folder,
            "optimize": board.metric,
            "best": board.trials[0].changes,
            **self.best.metrics,
            "tuning_rows": self.tuning_rows,
            "reported_rows": self.best.summary["reported_rows"],
            "seconds": self.seconds,
            "trials": [asdict(trial) for trial in board.trials],
        }
