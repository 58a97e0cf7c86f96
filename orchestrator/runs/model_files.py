"""Models as safetensors files, named by a fingerprint of their data and settings."""

import logging
import re

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.storage import models
from labelfleet.orchestrator.storage.folders import FolderKind
from labelfleet.workers.errors import UserError
from labelfleet.workers.units import Model, UnitResult

log = logging.getLogger(__name__)

MANIFEST, MODELS, UNFINISHED = "manifest.json", "models", "unfinished"
_OWN_NAME = re.compile(rf"([0-9a-f]{{32}})\.(?:safetensors|npz)(\.\w+\{storage.PARTIAL_SUFFIX})?")
RUN_FOLDER = FolderKind(
    "a finished run",
    finished=(MANIFEST, f"{MODELS}/.*"),
    unfinished=f"{UNFINISHED}/{_OWN_NAME.pattern}",
    leftovers=f"{MODELS}/{_OWN_NAME.pattern}",
)


class ModelFiles:
    """`models/` is part of the run; `unfinished/` holds only what resuming needs."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._is_first_plan = True

    def location(self, name: str, part: str = MODELS) -> str:
        return storage.join(self.folder, part, f"{name}.safetensors")

    def save_model(self, name: str, model: Model, part: str = MODELS) -> None:
        models.save_model(self.location(name, part), model)

    def load_model(self, name: str, part: str = MODELS) -> Model:
        return models.load_model(self.location(name, part))

    def save_unit(self, name: str, result: UnitResult) -> None:
        self.save_model(name, result.model)
        arrays = {"held_out": result.held_out}
        for number, fold in enumerate(result.folds):
            arrays |= {f"fold{number}.{key}": array for key, array in fold.arrays.items()}
        info = {"seconds": result.seconds, "folds": [fold.info for fold in result.folds]}
        self.save_model(name, Model(arrays, info), UNFINISHED)

    def load_unit(self, name: str) -> UnitResult | None:
        try:
            extras, model = self.load_model(name, UNFINISHED), self.load_model(name)
        except UserError:
            return None
        held_out = extras.arrays.pop("held_out")
        folds = [Model({}, info) for info in extras.info.get("folds", ())]
        for full_key, array in extras.arrays.items():
            number, _, key = full_key.removeprefix("fold").partition(".")
            folds[int(number)].arrays[key] = array
        return UnitResult(model, held_out, extras.info["seconds"], folds)

    def load_units(self, names: list[str]) -> list[UnitResult | None]:
        found = list(storage.in_parallel(self.load_unit, names, threads=4))
        # Later plans of a run find the files of its earlier ones, so only the first can tell.
        if self._is_first_plan and not any(found):
            files = storage.list_files(storage.join(self.folder, UNFINISHED))
            if any(file.endswith(".safetensors") for file in files):
                log.info(
                    "The unfinished units in %s come from other data, other settings or an "
                    "earlier release, and are fitted again.",
                    self.folder,
                )
        self._is_first_plan = False
        return found

    def preparation_location(self, name: str) -> str:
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
