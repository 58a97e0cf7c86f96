"""From a request's images or rows to its answer, on threads beside the event loop."""

import asyncio
import itertools
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from fastapi import HTTPException

from labelfleet.orchestrator.runs.run import StoredRun
from labelfleet.orchestrator.scoring.decisions import Rule
from labelfleet.orchestrator.workflows.in_memory import MOST_ROWS
from labelfleet.orchestrator.workflows.predictor import Pixels, Predictor
from labelfleet.orchestrator.workflows.row_encoding import RowEncoder
from labelfleet.orchestrator.workflows.serving.batching import Batcher
from labelfleet.orchestrator.workflows.serving.options import Limits
from labelfleet.workers.features import Matrix, stack
from labelfleet.workers.vision.decoding import TooManyPixels

# While one batch is in Python's hands, the other keeps the cores busy.
BATCHES_AT_ONCE = 2
IMAGES_A_BATCH = {"cpu": 8, "cuda": 64}
ROWS_FORM = 'JSON such as {"rows": [{"column": 1.5}]}'

Answer = list[dict[str, Any]]
Files = list[tuple[str, BinaryIO]]  # with their names


class Inputs(NamedTuple):
    size: int
    images: list[Pixels]
    columns: Matrix | None


class Service:
    def __init__(
        self,
        run: StoredRun,
        rule: Rule,
        top_k: int | None,
        limits: Limits,
        cores: int,
        gpus: float | None,
    ) -> None:
        self.run, self.rule, self.top_k, self.limits, self.cores = run, rule, top_k, limits, cores
        self.predictor, self.in_flight = Predictor(run, gpus), 0
        most = IMAGES_A_BATCH[self.predictor.device] if run.backbones else MOST_ROWS
        self._batcher = Batcher(self._compute, min(cores, BATCHES_AT_ONCE), most)
        self._readers = ThreadPoolExecutor(cores)
        if run.backbones:  # the first image is slow, and no client should wait for it
            self.predictor.features([self.predictor.pixels(np.zeros((64, 64, 3), np.uint8))])

    async def answer(self, files: Files, rows: bytes | str) -> Answer:
        """`rows` is JSON, which a run on images alone does not read."""
        inputs = await asyncio.wrap_future(self._readers.submit(self._read, files, rows))
        return await asyncio.wrap_future(self._batcher.submit(inputs, inputs.size))

    def _read(self, files: Files, rows: bytes | str) -> Inputs:
        if not self.predictor.rows:
            return Inputs(len(files), self._decode(files), None)
        columns = self._encode(self.predictor.rows, rows)
        if files and len(files) != columns.shape[0]:
            raise HTTPException(422, f"Send one row for each of the {len(files)} images.")
        return Inputs(columns.shape[0], self._decode(files), columns)

    def _decode(self, files: Files) -> list[Pixels]:
        images, most = [], max(1, round(self.limits.max_megapixels * 1e6))
        for number, (name, file) in enumerate(files, 1):
            try:
                images.append(self.predictor.pixels(file, most))
            except (OSError, ValueError) as error:
                status = 413 if isinstance(error, TooManyPixels) else 422
                raise HTTPException(status, f"Image {number}, {name}: {error}.") from None
        return images

    def _encode(self, encoder: RowEncoder, body: bytes | str) -> Matrix:
        try:
            rows = json.loads(body)["rows"]
        except (ValueError, KeyError, TypeError, RecursionError):
            rows = None
        if not rows or not isinstance(rows, list):
            where = " in a field `rows`, beside the images" if self.run.backbones else ""
            raise HTTPException(422, f"This run reads rows of a table. Send {ROWS_FORM}{where}.")
        if len(rows) > self.limits.max_rows:
            raise HTTPException(413, f"A request may have {self.limits.max_rows:,} rows.")
        for number, row in enumerate(rows, 1):
            if not isinstance(row, dict):
                raise HTTPException(422, f"Row {number} is not an object. Send {ROWS_FORM}.")
        try:
            return encoder.encode(rows)[1]
        except (ValueError, RecursionError) as error:
            raise HTTPException(422, str(error)) from None

    def _compute(self, requests: list[Inputs]) -> list[Answer]:
        # A request that is alone gets every core.
        threads = self.cores if self.in_flight <= 1 else max(1, self.cores // BATCHES_AT_ONCE)
        if (torch := sys.modules.get("torch")) and torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        sizes = [one.size for one in requests]
        images = [image for one in requests for image in one.images]
        columns = [one.columns for one in requests if one.columns is not None]
        features = self.predictor.features(images, stack(columns) if columns else None)
        scores, rows = self.predictor.scores(features), np.arange(sum(sizes))
        found = self.predictor.predictions(scores, self.rule, self.top_k, [""] * len(rows), rows)
        answers = (
            {"labels": labels, "scores": [score and round(score, 6) for score in own]}
            for labels, own in zip(found.labels, found.scores, strict=True)
        )
        return [list(itertools.islice(answers, size)) for size in sizes]
