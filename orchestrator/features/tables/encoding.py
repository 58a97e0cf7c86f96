"""Running a table's encoder: here for a table in memory, and in tasks for one on disk."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from labelfleet.orchestrator.data.dataset import Table
from labelfleet.orchestrator.data.parquet_table import ParquetTable
from labelfleet.orchestrator.engines import progress
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.features.tables.encoder import TableEncoder
from labelfleet.orchestrator.features.tables.hashing import matrix_digests as matrix_digests
from labelfleet.orchestrator.features.tables.hashing import table_digests
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.orchestrator.storage.fingerprint import fingerprint
from labelfleet.workers.features import Features, Matrix, stack

# The encoder of a table on disk learns from a sample of so many cells, or of so many rows.
SAMPLE_CELLS, FEWEST_SAMPLE_ROWS = 2**23, 5000


def fit_encoder(table: Table, workspace: Workspace, beside_images: bool = False) -> TableEncoder:
    if not isinstance(table, ParquetTable):
        return TableEncoder.fit(table, beside_images)
    sample = table.sample(max(FEWEST_SAMPLE_ROWS, SAMPLE_CELLS // table.shape[1]))
    calls = [(sample, beside_images)]
    [encoder] = workspace.engine().map_files(table.locations, fit_to_sample, calls, 1)
    return encoder


def encode(encoder: TableEncoder, tables: Sequence[Table], engine: Engine) -> Features:
    """The rows of `tables`, one table after another."""
    blocks = encoder.column_blocks()
    if not any(isinstance(table, ParquetTable) for table in tables):
        matrix = stack([encoder.transform(table) for table in tables])
        return replace(Features.of(matrix), column_blocks=blocks)
    shards, sizes = list[Any](), list[int]()
    for table in tables:
        if isinstance(table, ParquetTable):
            shards += _map_parts(encode_part, encoder, table, engine, keep=True)
            sizes += table.sizes
        else:
            shards.append(engine.share(encoder.transform(table)))
            sizes.append(table.shape[0])
    shape, name = (encoder.n_outputs,), tables_name(encoder, tables)
    return Features(shards, tuple(sizes), shape, engine.fetch, (), encoder.is_sparse, name, blocks)


def tables_name(encoder: TableEncoder, tables: Sequence[Table]) -> str:
    """A fingerprint of their features."""
    own = [one.stamp if isinstance(one, ParquetTable) else table_digests(one) for one in tables]
    return fingerprint(encoder, own)


def row_digests(encoder: TableEncoder, table: Table, workspace: Workspace) -> np.ndarray:
    """(rows,) uint64, equal for rows with the same values, in whatever file they are."""
    if not isinstance(table, ParquetTable):
        return table_digests(table)
    return np.concatenate(list(_map_parts(digest_part, encoder, table, workspace.engine())))


def _map_parts(
    function: Callable[..., Any],
    encoder: TableEncoder,
    table: ParquetTable,
    engine: Engine,
    keep: bool = False,
) -> Iterator[Any]:
    count = len(table.sizes)
    calls = ((encoder, table.part(index)) for index in range(count))
    results = engine.map_files(table.locations, function, calls, count, keep)
    with progress.track("Reading rows" if keep else "Comparing rows", table.shape[0]) as advance:
        for size, result in zip(table.sizes, results, strict=True):
            advance(size)
            yield result


def fit_to_sample(sample: ParquetTable, beside_images: bool, *, device: str) -> TableEncoder:
    return TableEncoder.fit(sample.read(), beside_images)


def encode_part(encoder: TableEncoder, part: ParquetTable, *, device: str) -> Matrix:
    return encoder.transform(part.read())


def digest_part(encoder: TableEncoder, part: ParquetTable, *, device: str) -> np.ndarray:
    return table_digests(part.read())
