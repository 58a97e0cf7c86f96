"""Vectors of each row's text from a pretrained sentence encoder, kept in the feature cache."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from labelfleet.orchestrator.data import cells
from labelfleet.orchestrator.data.dataset import Table
from labelfleet.orchestrator.data.parquet_table import ParquetTable
from labelfleet.orchestrator.engines import progress
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.features.cache import Cache
from labelfleet.orchestrator.features.images.assembly import assemble
from labelfleet.orchestrator.features.images.hub import model_file
from labelfleet.orchestrator.features.images.shards import DamagedShard, Manifest, Shard
from labelfleet.orchestrator.features.tables.encoder import TableEncoder
from labelfleet.orchestrator.storage.fingerprint import fingerprint
from labelfleet.workers.errors import UserError
from labelfleet.workers.features import ColumnBlock, Features
from labelfleet.workers.tables.sentences import MOST_TOKENS, embed_texts

log = logging.getLogger(__name__)

TASK_ROWS = 1024
CORE_SECONDS_A_ROW = 0.005


class SentenceEncoder:
    """`name` is a hub repository, or a folder, with `onnx/model.onnx` and `tokenizer.json`."""

    def __init__(self, name: str, encoder: TableEncoder, cache: Cache) -> None:
        self.name, self.columns = name, encoder.text_columns
        try:
            self.model = np.fromfile(model_file(name, "onnx/model.onnx"), np.uint8)
            self.tokenizer = Path(model_file(name, "tokenizer.json")).read_text("utf-8")
        except (UserError, OSError) as error:
            raise UserError(
                f"features.text_encoder={name} is no hub repository or folder that gave "
                "onnx/model.onnx and tokenizer.json. Check the name and the network, or set it "
                "to null."
            ) from error
        self.digest = fingerprint(self.model, self.tokenizer)
        if encoder.text_encoder not in ("", self.digest):
            raise UserError(f"The weights of {name} are not those that this run was trained with.")
        description = {"name": name, "digest": self.digest, "tokens": MOST_TOKENS}
        self.manifest = Manifest(cache, description)

    def seconds(self, rows: int) -> float:
        return rows * CORE_SECONDS_A_ROW

    def featurize(self, tables: Sequence[Table], engine: Engine) -> Features:
        """A row's text columns are read as one text."""
        texts = [text for table in tables for text in self._texts(table)]
        digests, damaged = [fingerprint(text) for text in texts], set()
        while True:
            self._compute(texts, digests, engine)
            try:
                found = assemble([self.manifest], digests, engine)
                return replace(
                    found, column_blocks=(ColumnBlock("sentences", 0, *found.row_shape),)
                )
            except DamagedShard as error:
                if error.args[0] in damaged:
                    raise
                damaged.add(error.args[0])
                self.manifest.drop(error.args[0])

    def _texts(self, table: Table) -> list[str]:
        if isinstance(table, ParquetTable):
            parts = (table.part(index).read() for index in range(len(table.sizes)))
            return [text for part in parts for text in self._texts(part)]
        columns = (cells.as_text(table[name]).to_pylist() for name in self.columns)
        return ["\n".join(row) for row in zip(*columns, strict=True)]

    def _compute(self, texts: list[str], digests: list[str], engine: Engine) -> None:
        new = {
            digests[row]: texts[row] for row in np.flatnonzero(self.manifest.locate(digests)[0] < 0)
        }
        if not new:
            return
        log.info("%s: %d texts to compute.", self.name, len(new))
        order = sorted(new, key=lambda digest: len(new[digest]))  # so that batches need no padding
        lots = [order[start : start + TASK_ROWS] for start in range(0, len(order), TASK_ROWS)]
        model = engine.share_once(self, self.model)
        calls = ((model, self.tokenizer, [new[digest] for digest in lot]) for lot in lots)
        with progress.track("Sentence vectors", len(new)) as advance:
            for index, values in engine.map(embed_texts, calls, len(lots), gpu=False):
                shard = Shard(lots[index], values, ())
                self.manifest.add(shard.write(self.manifest.folder), lots[index])
                advance(len(values))
