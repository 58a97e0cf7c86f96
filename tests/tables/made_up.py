"""Small tables, and a way to fit them."""

import numpy as np
import pyarrow as pa

from labelfleet.orchestrator.config.loading import load_recipe
from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.features.tables.encoder import TableEncoder
from labelfleet.orchestrator.features.tables.encoding import encode
from labelfleet.orchestrator.pipeline.fitting import fit_model
from labelfleet.orchestrator.pipeline.splitting import RowConstraints
from tests.chains.data import as_targets


def as_table(columns, text=None):
    table = pa.table(columns)
    fields = [f.with_metadata({"kind": "text"}) if f.name == text else f for f in table.schema]
    return table.cast(pa.schema(fields))


def fit_table(table, codes, settings, groups=None):
    """A model of the first two thirds of the rows, and its scores of the rest."""
    size, engine = 2 * len(table) // 3, LocalEngine(gpus_per_task=0)
    encoder = TableEncoder.fit(table[:size])
    fitted = fit_model(
        encode(encoder, [table[:size]], engine),
        as_targets(np.asarray(codes, int)[:size]),
        load_recipe("default", settings),
        engine,
        rows=RowConstraints(np.arange(size) if groups is None else groups[:size]),
    )
    return fitted, fitted.scores(encoder.transform(table[size:])), np.asarray(codes)[size:]
