"""A run's model in this process: answers in milliseconds, with no tasks and no feature cache."""

import os
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data.predictions import Predictions
from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.features.cache import Cache
from labelfleet.orchestrator.pipeline.inference import decided_scores, to_predictions
from labelfleet.orchestrator.runs.run import StoredRun
from labelfleet.orchestrator.scoring.cells import dense
from labelfleet.orchestrator.scoring.decisions import Rule
from labelfleet.orchestrator.workflows.row_encoding import RowEncoder
from labelfleet.workers.features import Matrix
from labelfleet.workers.runtime import run_task
from labelfleet.workers.vision.decoding import to_rgb

Pixels = list[np.ndarray]  # one image, as each backbone reads it
_loading = threading.Lock()


class Predictor:
    """Its methods may be called from several threads."""

    def __init__(
        self, run: StoredRun, gpus: float | None = None, floats: str | None = None
    ) -> None:
        """`floats` replaces the precision of backbones that do not run in int8."""
        self.run, self.backbones = run, list[tuple[Any, ...]]()
        self.rows = run.encoder and RowEncoder(run.encoder, run.layout)
        engine = LocalEngine(gpus)
        uses_gpu = run.backbones or any(one.learner.uses_gpu for one in run.fitted.members)
        self.device = engine.device if uses_gpu else "cpu"
        if (backbones := run.featurizer(cache := Cache()).backbones) is not None:
            from labelfleet.workers.vision.extraction import shared_backbone

            # A compiled backbone from training is used, but no cache is begun.
            compiled = cache.compiled if os.path.isdir(cache.compiled or "") else None
            for backbone in backbones.backbones:
                extractor = backbones.extractor(backbone, [run.recipe.channel_block], engine)
                if floats and extractor.precision != "int8":
                    extractor = replace(extractor, precision=floats)
                device = "cpu" if extractor.precision == "int8" else self.device
                # Holding the network keeps it from being built again.
                network = shared_backbone(extractor, backbone.weights, device, compiled)
                self.backbones.append((extractor, backbone.weights, device, network))
        if self.device != "cpu":
            run_task(lambda device: None, engine.cores, self.device)  # sets CUDA up as tasks do

    def pixels(self, image: Any, max_pixels: int | None = None) -> Pixels:
        """Of bytes, a path, an open file, a PIL image or an array; or `OSError` or `ValueError`."""
        if isinstance(image, str | os.PathLike):
            image = storage.read_bytes(storage.absolute(image))
        elif hasattr(image, "read"):
            image = image.read()
        steps = [extractor.preprocessing for extractor, *_ in self.backbones]
        if isinstance(image, bytes | bytearray | memoryview):
            return [step.pixels(bytes(image), max_pixels) for step in steps]
        picture = to_rgb(_picture(image))
        return [np.asarray(step.resized(picture)) for step in steps]

    def features(self, images: Sequence[Pixels], columns: Matrix | None = None) -> Matrix:
        """`columns` are the features from `rows`, for a run that reads any."""
        if columns is not None and not images:
            return columns
        from labelfleet.workers.vision.extraction import extract

        blocks, parts = [self.run.recipe.channel_block], []
        for place, (extractor, weights, device, _) in enumerate(self.backbones):
            pictures = [one[place] for one in images]
            parts += extract(extractor, weights, pictures, blocks, device=device)
        values, most = [part.values for part in parts], np.finfo(np.float16).max
        values += [] if columns is None else [dense(columns).clip(-most, most)]
        return np.concatenate(values, axis=-1, dtype=np.float16)

    def scores(self, features: Matrix) -> Matrix:
        return self.run.fitted.scores(features, self.device)

    def predictions(
        self, scores: Matrix, rule: Rule, top_k: int | None, ids: list[str], places: np.ndarray
    ) -> Predictions:
        """`places` says which of `ids` the rows of `scores` belong to."""
        schema = self.run.fitted.schema
        return to_predictions(schema, decided_scores([scores], rule, schema, top_k), ids, places)


def _picture(image: Any) -> Image.Image:
    """A picture that may be changed."""
    if isinstance(image, Image.Image):
        with _loading:  # Pillow reads an opened file at its first use
            image.load()
        picture = image.copy()
    else:
        array = np.asarray(image)
        array = array[..., 0] if array.shape[2:] == (1,) else array
        if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
            raise ValueError(
                f"it is {array.dtype} of shape {array.shape}; give a file's bytes, a path, a PIL "
                "image, or uint8 of shape (height, width, 3) in RGB order"
            )
        picture = Image.fromarray(array)
    if not picture.width or not picture.height:
        raise ValueError("it has no pixels")
    return picture
