"""Comparing new rows with what a run was trained on, before they are scored."""

import logging

import numpy as np
import pyarrow as pa

from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.data.dataset import Dataset
from labelfleet.orchestrator.data.parquet_table import ParquetTable
from labelfleet.orchestrator.features.tables.encoder import TableEncoder
from labelfleet.orchestrator.features.tables.numeric import Number
from labelfleet.orchestrator.features.tables.values import is_blank
from labelfleet.workers.errors import UserError

log = logging.getLogger(__name__)

SAMPLE_ROWS = 5000
# Any column may be blank in one row in ten, so one or two rows are never refused.
LEAST_BLANK_SHARE, BY_CHANCE = 0.1, 0.002
FEWEST_COMPARED = 20


def check_columns(encoder: TableEncoder | None, data: Dataset) -> None:
    """Refuse a column that is all blank, and warn of one that seems to have another unit."""
    table = data.table
    if encoder is None or encoder.names is None:
        return
    if isinstance(table, ParquetTable):
        table = table.sample(SAMPLE_ROWS).read()
    assert isinstance(table, pa.Table)
    blank = [
        name
        for name, share in zip(encoder.names, encoder.blank_shares, strict=True)
        if max(share, LEAST_BLANK_SHARE) ** len(table) < BY_CHANCE and is_blank(table[name]).all()
    ]
    if blank:
        raise UserError(
            f"{data.source}: every row is blank in {cells.listing(blank)}, which the run learned "
            "from. Fill in the values, or train again with --ignore for such columns."
        )
    for part in encoder.parts:
        if isinstance(part, Number) and part.usual:
            _compare(part, part.read(table))


def _compare(column: Number, values: np.ndarray) -> None:
    (low, high), values = column.usual, values[np.isfinite(values) & (values != 0)]
    # A long tail puts one or two rows far outside the range by chance.
    if len(values) < (3 if column.has_long_tail else 1):
        return
    # A few rows may lie a little outside the range by chance.
    margin = 0 if len(values) >= FEWEST_COMPARED else 3 * (high - low)
    if np.mean((values < low - margin) | (values > high + margin)) > 0.6:
        log.warning(
            "Column %r is typically %.4g here, but lay from %.4g to %.4g in training. "
            "Check its unit: predictions outside that range are unreliable.",
            *(column.name, np.median(values), low, high),
        )
