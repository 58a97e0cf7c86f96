"""`compare`: whether one run is better than another, on the same rows."""

import logging
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import reduce
from typing import Any

import numpy as np
from scipy import sparse

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data.cells import listing
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.orchestrator.pipeline.assessment import assess
from labelfleet.orchestrator.pipeline.splitting import join_groups
from labelfleet.orchestrator.report.names import Names
from labelfleet.orchestrator.runs.manifest import load_run
from labelfleet.orchestrator.runs.run import StoredRun
from labelfleet.orchestrator.scoring.comparison import Contender, Difference
from labelfleet.orchestrator.scoring.intervals import intervals, jackknife
from labelfleet.orchestrator.scoring.metrics import Evaluation
from labelfleet.orchestrator.workflows.labelled_rows import LabelledRows
from labelfleet.workers.errors import UserError
from labelfleet.workers.targets import UNKNOWN, Targets

log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class Comparison:
    rows: int
    trained_rows: int  # left out, because one of the runs trained on them
    metric: str  # the one that the first run was tuned for
    runs: list[dict[str, Any]]  # each one's name, metrics and intervals
    comparisons: list[Difference]  # of each later run with the first

    def __repr__(self) -> str:
        verdicts = " ".join(one.in_words(self.metric) for one in self.comparisons)
        return f"<Comparison on {self.rows:,} rows: {verdicts}>"

    def to_json(self) -> dict[str, Any]:
        worded = [asdict(one) | {"verdict": one.in_words(self.metric)} for one in self.comparisons]
        return vars(self) | {"comparisons": worded}


def compare(
    runs: Sequence[StoredRun | storage.Location],
    data: Any,
    *,
    skip_bad_images: bool = False,
    columns: DataOptions,
    resources: Resources,
) -> Comparison:
    """Each later run against the first, on the labelled rows that none of them trained on."""
    if isinstance(runs, str | os.PathLike | StoredRun) or len(runs) < 2:
        raise UserError("Give at least two runs to compare; `evaluate` measures one.")
    names = [one.folder if isinstance(one, StoredRun) else os.fspath(one) for one in runs]
    opened = [one if isinstance(one, StoredRun) else load_run(one) for one in runs]
    is_tags = [run.fitted.schema.is_tags for run in opened]
    if len(set(is_tags)) > 1:
        raise UserError(
            f"{names[is_tags.index(True)]} predicts tags and {names[is_tags.index(False)]} "
            "predicts classes, so they cannot be compared."
        )
    with Workspace(resources) as workspace:
        files = [LabelledRows.read(r, data, columns, workspace, skip_bad_images) for r in opened]
        files, trained = _new_to_all(files)
        truths = (_all_tags if is_tags[0] else _common_targets)([file.truth for file in files])
        groups = join_groups(len(files[0]), *(file.groups for file in files))
        readable = {label: name for run in opened for label, name in run.label_names.items()}
        contenders = []
        for name, file, truth in zip(names, files, truths, strict=True):
            if is_tags[0] and (lacking := np.count_nonzero(truth.counts()[len(file.run.labels) :])):
                log.info("%s lacks %d of the labels compared, and misses them.", name, lacking)
            fitted = file.run.fitted
            found = assess(fitted, file.scores(fitted, workspace), truth)
            labels = _label_figures(found, Names(truth.schema, readable))
            contenders.append(Contender(name, found.metrics, jackknife(found, groups), labels))
    measured = [
        {"run": one.name, "metrics": one.metrics, "intervals": intervals(one.metrics, one.left_out)}
        for one in contenders
    ]
    differences = [Difference.of(one, contenders[0]) for one in contenders[1:]]
    return Comparison(len(groups), trained, opened[0].summary["optimize"], measured, differences)


def _label_figures(found: Evaluation, names: Names) -> dict[str, tuple[int, float]]:
    assert found.outcomes is not None
    true, f1 = found.outcomes.counts.label_true, found.outcomes.counts.label_f1
    seen = np.flatnonzero(true).tolist()
    return {names.output(one): (int(true[one]), float(f1[one])) for one in seen}


def _new_to_all(files: list[LabelledRows]) -> tuple[list[LabelledRows], int]:
    """The rows that every run can read and none trained on, and how many were trained on."""
    readable = reduce(np.intersect1d, (file.numbers for file in files))
    new = np.setdiff1d(readable, np.concatenate([file.numbers[file.trained] for file in files]))
    if not len(new):
        raise UserError(
            f"The runs trained on all {len(readable):,} rows of {files[0].data.source}. "
            "Give --data with rows that none of them has seen."
        )
    return [file.where(np.isin(file.numbers, new)) for file in files], len(readable) - len(new)


def _all_tags(truths: list[Targets]) -> list[Targets]:
    """Each run answers for the others' tags too, so that knowing fewer is no advantage."""

    def joined(own: Targets, other: Targets) -> Targets:
        known = set(own.schema.names)
        more = other.select(np.flatnonzero([name not in known for name in other.schema.names]))
        return Targets.from_tags(
            own.schema.names + more.schema.names,
            sparse.hstack([own.positives, more.positives]),
            sparse.hstack([own.unknown, more.unknown]),
        )

    return [reduce(joined, truths, own) for own in truths]


def _common_targets(truths: list[Targets]) -> list[Targets]:
    """With blanks for the targets that some run lacks."""
    names = [set(truth.schema.names) for truth in truths]
    common = set.intersection(*names)
    if not common:
        raise UserError("The runs have no target in common, so they cannot be compared.")
    if others := sorted(set.union(*names) - common):
        log.info("Not compared, since only some runs predict them: %s.", listing(others))
    return [
        Targets.from_codes(t.schema, np.where(np.isin(t.schema.names, others), UNKNOWN, t.codes()))
        for t in truths
    ]
