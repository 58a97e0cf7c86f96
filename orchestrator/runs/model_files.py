"""Models as safetensors files, named by a fingerprint of their data and settings."""

import json
import re
from typing import Any

import numpy as np
import safetensors
from safetensors import numpy as safetensors_numpy

from orchestrator import storage
from orchestrator.runs import archives
from workers.errors import UserError
from workers.units import Model, Shared, UnitResult

MODELS, UNFINISHED = "models", "unfinished"
_INFO, _ESTIMATORS = ".info", ".estimators"
_OWN_NAME = re.compile(rf"([0-9a-f]{{32}})\.(?:safetensors|npz)(\.\w+\{storage.PARTIAL_SUFFIX})?")


class ModelFiles:
    """`models/` is part of the run; `unfinished/` holds only what resuming needs."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def location(self, name: str, part: str = MODELS) -> str:
        return storage.join(self.folder, part, f"{name}.safetensors")

    def save_model(self, name: str, model: Model, part: str = MODELS) -> None:
        arrays = {key: np.asarray(array, order="C") for key, array in model.arrays.items()}
        arrays[_INFO] = np.frombuffer(json.dumps(model.info).encode(), np.uint8)
        if model.estimators:
            from orchestrator.runs.third_party import dump_estimators

            arrays[_ESTIMATORS] = np.frombuffer(dump_estimators(model.estimators), np.uint8)
        storage.write_bytes(self.location(name, part), safetensors_numpy.save(arrays))

    def load_model(self, name: str, part: str = MODELS) -> Model:
        location = self.location(name, part)
        try:
            arrays = safetensors_numpy.load(storage.read_bytes(location))
            model = Model(arrays, json.loads(arrays.pop(_INFO).tobytes()))
        except (FileNotFoundError, ValueError, KeyError, safetensors.SafetensorError) as error:
            raise UserError(f"{location} is missing or damaged; train the run again.") from error
        if _ESTIMATORS in arrays:
            from orchestrator.runs.third_party import load_estimators

            model.estimators = load_estimators(arrays.pop(_ESTIMATORS).tobytes())
        return model

    def save_unit(self, name: str, result: UnitResult) -> None:
        self.save_model(name, result.model)
        extras = Model({"held_out": result.held_out}, {"seconds": result.seconds})
        self.save_model(name, extras, UNFINISHED)

    def load_unit(self, name: str) -> UnitResult | None:
        try:
            extras = self.load_model(name, UNFINISHED)
            return UnitResult(
                self.load_model(name), extras.arrays["held_out"], extras.info["seconds"]
            )
        except UserError:
            return None

    def save_preparation(self, name: str, model_name: str, scratch: dict[str, Any]) -> None:
        """What was computed beside the shared model, which is stored as `model_name`."""
        archives.save(self._archive(name), [model_name, scratch])

    def load_preparation(self, name: str) -> Shared | None:
        try:
            model_name, scratch = archives.load(self._archive(name))
            return Shared(self.load_model(model_name), scratch)
        except (UserError, FileNotFoundError, *archives.DAMAGE):
            return None

    def _archive(self, name: str) -> str:
        return storage.join(self.folder, UNFINISHED, f"{name}.npz")

    def keep_only(self, names: set[str]) -> None:
        for part in (MODELS, UNFINISHED):
            for file in storage.list_files(storage.join(self.folder, part)):
                own = _OWN_NAME.fullmatch(file)
                if own and (part == UNFINISHED or own[2] or own[1] not in names):
                    storage.delete(storage.join(self.folder, part, file))
        beside = storage.list_files(self.folder)
        for file in beside:  # an earlier attempt may have been killed while it wrote one of these
            if file.endswith(storage.PARTIAL_SUFFIX) and file.rsplit(".", 2)[0] in beside:
                storage.delete(storage.join(self.folder, file))
        storage.delete_if_empty(storage.join(self.folder, UNFINISHED))
