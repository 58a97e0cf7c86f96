"""Models as safetensors files, named by a fingerprint of their data and settings."""

import re
from typing import Any

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.storage import archives, models
from labelfleet.orchestrator.storage.folders import FolderKind
from labelfleet.workers.errors import UserError
from labelfleet.workers.units import Model, Shared, UnitResult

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

    def location(self, name: str, part: str = MODELS) -> str:
        return storage.join(self.folder, part, f"{name}.safetensors")

    def save_model(self, name: str, model: Model, part: str = MODELS) -> None:
        models.save_model(self.location(name, part), model)

    def load_model(self, name: str, part: str = MODELS) -> Model:
        return models.load_model(self.location(name, part))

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
