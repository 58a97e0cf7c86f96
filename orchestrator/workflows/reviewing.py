"""`review`: the labels of a file that are likeliest to be wrong or missing."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.config.loading import vary
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.features.images.copies import copy_groups
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.orchestrator.pipeline.assessment import assess
from labelfleet.orchestrator.pipeline.fitted import Fitted
from labelfleet.orchestrator.pipeline.input_fitting import fit_inputs
from labelfleet.orchestrator.pipeline.label_names import LabelNames
from labelfleet.orchestrator.pipeline.problem import Problem
from labelfleet.orchestrator.pipeline.splitting import (
    FEWEST_GROUPS,
    RowConstraints,
    stratified_places,
)
from labelfleet.orchestrator.report.names import Names
from labelfleet.orchestrator.report.output_files import (
    REVIEW_COLUMNS,
    check_destination,
    suffix_of,
    write_table,
)
from labelfleet.orchestrator.runs.manifest import load_run
from labelfleet.orchestrator.runs.run import StoredRun
from labelfleet.orchestrator.scoring.label_errors import disagreeing_copies, find_suspects
from labelfleet.orchestrator.workflows.labelled_rows import LabelledRows
from labelfleet.workers.errors import UserError
from labelfleet.workers.targets import Targets

log = logging.getLogger(__name__)

FOLDS = 5
# The run has chosen its backbones and labels, and the folds must not choose others.
AS_CHOSEN = {"features.select": False, "labels.subset": "all", "labels.min_count": 0}


@dataclass(frozen=True, repr=False)
class Review:
    """Doubtful cells, likeliest error first."""

    ids: list[str]
    labels: list[str]  # a tag, or a multi-class target
    given: list[int | str]  # 1 or 0 for a tag, or the given class
    scores: list[float]  # the probability of the tag, or of the given class
    copies: list[list[str]]  # the ids of each image's copies, where their labels disagree

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"<Review: {len(self):,} doubtful labels>"

    def columns(self) -> dict[str, list[Any]]:
        scores = [round(score, 6) for score in self.scores]
        values: list[list[Any]] = [self.ids, self.labels, self.given, scores]
        return dict(zip(REVIEW_COLUMNS, values, strict=True))

    def to_pandas(self) -> Any:
        import pandas

        return pandas.DataFrame(self.columns())


def review(
    run: StoredRun | storage.Location,
    data: Any,
    out: storage.Location | None = None,
    *,
    overwrite: bool = False,
    skip_bad_images: bool = False,
    columns: DataOptions,
    resources: Resources,
) -> Review:
    """Rank the doubtful labels of a file or table. `out` is a .csv, .parquet or .html file."""
    run = run if isinstance(run, StoredRun) else load_run(run)
    if out is not None:
        check_destination("--out", out, "review", overwrite)
    with Workspace(resources) as workspace:
        every_row = replace(columns, all_rows=True)
        rows = LabelledRows.read(run, data, every_row, workspace, skip_bad_images)
        scores = _unbiased_scores(rows, workspace)
    suspects, names = find_suspects(scores, rows.truth), Names(rows.truth.schema, run.label_names)
    copies = disagreeing_copies(copy_groups([rows.data]), rows.truth) if rows.data.images else []
    if copies:
        log.info("%d images have copies whose labels disagree; .html lists them.", len(copies))
    ids, parts = rows.data.ids, [names.parts(output) for output in suspects.outputs.tolist()]
    found = Review(
        [ids[row] for row in suspects.rows.tolist()],
        [own[0] for own in parts],
        suspects.given.astype(int).tolist() if names.schema.is_tags else [p[1] for p in parts],
        suspects.scores.tolist(),
        [[ids[row] for row in own] for own in copies],
    )
    if out is not None and suffix_of(out) == ".html":
        from labelfleet.orchestrator.report.review_page import render_review

        page = render_review(rows.data, rows.truth, scores, suspects, copies, names)
        storage.write_text(out, page)
    elif out is not None:
        write_table(found.columns(), out)
    return found


def folds_of(truth: Targets, groups: np.ndarray, seed: int) -> list[np.ndarray]:
    """A mask of rows for each fold."""
    folds = stratified_places(truth, groups, seed) % FOLDS
    return [folds == fold for fold in range(FOLDS)]


def _unbiased_scores(rows: LabelledRows, workspace: Workspace) -> sparse.csr_array:
    """Each row's scores from a model that has not learned its labels, as `Outcomes.scores`.

    A run keeps no scores of its training rows, since they would tell what those rows were.
    """
    run, size = rows.run, len(rows)
    trained = rows.trained if run.knows_its_rows else np.ones(size, bool)
    trained = np.isin(rows.groups, rows.groups[trained])
    parts = [] if trained.all() else [(~trained, _scores(run.fitted, rows, ~trained, workspace))]
    if trained.any():
        _check_enough(rows, int(trained.sum()))
        recipe = vary(run.recipe, run.fitted.members[0].changes | AS_CHOSEN)
        featurizer, engine = run.featurizer(workspace.cache), workspace.engine()
        for number, fold in enumerate(folds_of(rows.truth, rows.groups, recipe.seed), 1):
            if (wanted := fold & trained).any():
                log.info("Fold %d of %d.", number, FOLDS)
                apart = RowConstraints(rows.groups, valid=fold)
                part = Problem(rows.data, [rows.data], rows.truth, apart, None, run.encoder, None)
                fitted, _ = fit_inputs(
                    part, featurizer, recipe, engine, LabelNames(run.label_names)
                )
                parts.append((wanted, _scores(fitted, rows, wanted, workspace)))
    order = np.argsort(np.concatenate([np.flatnonzero(mask) for mask, _ in parts]))
    return sparse.vstack([scores for _, scores in parts], format="csr")[order]


def _check_enough(rows: LabelledRows, trained: int) -> None:
    run, source = rows.run, rows.data.source
    if len(np.unique(rows.groups)) < FOLDS * FEWEST_GROUPS:
        raise UserError(
            f"The run may have learned the labels of {source}, which has too few distinct rows to "
            f"train on without them. Review at least {FOLDS * FEWEST_GROUPS} rows together."
        )
    log.info(
        "The run %s %d of these rows, so its recipe is trained again on %s without each fifth.",
        *("trained on" if run.knows_its_rows else "may have trained on", trained, source),
    )
    if len(rows) < run.fitted.training_rows / 2:
        log.warning("Those models learn from fewer rows than the run; review its whole file.")


def _scores(
    fitted: Fitted, rows: LabelledRows, wanted: np.ndarray, workspace: Workspace
) -> sparse.csr_array:
    own = rows.where(wanted)
    outcomes = assess(fitted, own.scores(fitted, workspace), own.truth).outcomes
    assert outcomes is not None
    return outcomes.scores
