"""Recording the rows that a run trains on, and finding them again in another file."""

import logging
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from labelfleet.orchestrator.data.dataset import Dataset
from labelfleet.orchestrator.data.parquet_table import ParquetTable
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.features.featurizer import Featurizer
from labelfleet.orchestrator.features.tables.encoder import TableEncoder
from labelfleet.orchestrator.features.tables.encoding import row_digests
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.orchestrator.pipeline.problem import Problem
from labelfleet.orchestrator.pipeline.splitting import repeated_rows
from labelfleet.orchestrator.runs.image_codes import has_code, image_codes
from labelfleet.orchestrator.runs.run import StoredRun
from labelfleet.orchestrator.runs.trained_rows import SAMPLE_ROWS, TrainedRows, guessing_bits

log = logging.getLogger(__name__)


def record_rows(problem: Problem, featurizer: Featurizer, engine: Engine) -> TrainedRows:
    """Of the training file. Images that fine-tuned a backbone count too."""
    data = problem.files[0]
    if featurizer.backbones is not None:
        tuned = {one for own in featurizer.backbones.backbones for one in own.seen_digests}
        files = TrainedRows.of(_as_numbers([*(data.digests or ()), *sorted(tuned)]))
        assert data.signatures is not None
        return replace(files, image_codes=image_codes(data.signatures))
    assert problem.encoder is not None and problem.digests is not None
    digests = problem.digests[: len(data)]
    if repeated_rows(digests) is None:  # so few distinct rows that new ones will equal them
        return TrainedRows.of(digests, 0)
    if isinstance(data.table, ParquetTable):
        calls = [(problem.encoder, data.table.sample(SAMPLE_ROWS))]
        [bits] = engine.map_files(data.table.locations, _fewest_bits, calls, 1)
        return TrainedRows.of(digests, bits)
    return TrainedRows.of(digests, guessing_bits(problem.encoder.transform(data.table)))


def _fewest_bits(encoder: TableEncoder, sample: ParquetTable, *, device: str) -> float:
    return float(guessing_bits(encoder.transform(sample.read())).min())


def digests_of(run: StoredRun, data: Dataset, workspace: Workspace) -> np.ndarray:
    """(rows,) uint64, as `record_rows` took them."""
    if data.digests is not None:
        return _as_numbers(data.digests)
    assert run.encoder is not None
    return row_digests(run.encoder, data.table, workspace)


def find_trained(run: StoredRun, data: Dataset, digests: np.ndarray) -> np.ndarray:
    """(rows,) True where the run is known to have trained on a row, or on a copy of its image."""
    if run.trained_rows is None:
        log.warning(
            "%s is from an earlier labelfleet, and cannot tell which rows it trained on. "
            "Train it again to record them.",
            run.folder,
        )
        return np.zeros(len(digests), bool)
    overlap = run.trained_rows.find(digests)
    if overlap.chance >= 0.001 and not overlap.rows.all():
        log.info(
            "These rows are easy to guess, so the run keeps very short digests of them: "
            "about 1 new row in %d is taken for a training row too.",
            round(1 / overlap.chance),
        )
    if data.signatures is not None and len(codes := run.trained_rows.image_codes):
        return np.asarray(overlap.rows | has_code(data.signatures, codes))
    return overlap.rows


def _as_numbers(digests: Iterable[str]) -> np.ndarray:
    return np.array([int(digest[:16], 16) for digest in digests], np.uint64)
