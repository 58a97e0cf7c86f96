"""The folder of a fine-tuned backbone. Each file appears whole, and the backbone comes last."""

import json
import re
from contextlib import suppress
from typing import Any

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.storage.folders import FolderKind
from labelfleet.orchestrator.storage.models import load_model, save_model
from labelfleet.workers.errors import UserError
from labelfleet.workers.units import Model

FORMAT = 1
BACKBONE, CHECKPOINT, SUMMARY = "backbone.safetensors", "checkpoint.safetensors", "summary.json"
# Arrays beside the weights, so that no copy of the file forgets which rows it has seen.
SEEN_DIGESTS, SEEN_GROUPS = ".seen_digests", ".seen_groups"
_PARTIAL = rf"({BACKBONE}|{CHECKPOINT}|{SUMMARY})\.\w+\{storage.PARTIAL_SUFFIX}"
BACKBONE_FOLDER = FolderKind("a fine-tuned backbone", (BACKBONE,), CHECKPOINT, _PARTIAL)


class BackboneFolder:
    def __init__(self, folder: storage.Location) -> None:
        self.folder = storage.absolute(folder)

    def holds(self, file: str) -> bool:
        return storage.is_file(storage.join(self.folder, file))

    def _save(self, file: str, model: Model) -> None:
        save_model(storage.join(self.folder, file), model)

    def _load(self, file: str) -> Model:
        return load_model(storage.join(self.folder, file))

    def save_checkpoint(self, name: str, state: Model) -> None:
        self._save(CHECKPOINT, Model(state.arrays, state.info | {"fingerprint": name}))

    def checkpoint(self, name: str, overwrite: bool) -> Model | None:
        """The last checkpoint, if its data and settings have the fingerprint `name`."""
        if not self.holds(CHECKPOINT):
            return None
        with suppress(UserError):  # then the file is damaged, or another program's
            if (state := self._load(CHECKPOINT)).info.get("fingerprint") == name:
                return state
        if not overwrite:
            raise UserError(
                f"{self.folder} holds a {CHECKPOINT} of other data or settings, or a damaged one. "
                "Repeat its command to resume it, or add --overwrite to start again."
            )
        return None

    def finish(self, backbone: Model, summary: dict[str, Any]) -> None:
        text = json.dumps(summary, indent=1)
        storage.write_bytes(storage.join(self.folder, SUMMARY), text.encode())
        self._save(BACKBONE, Model(backbone.arrays, backbone.info | {"format": FORMAT}))
        for name in storage.list_files(self.folder):
            if name == CHECKPOINT or re.fullmatch(_PARTIAL, name):
                storage.delete(storage.join(self.folder, name))

    def backbone(self) -> Model:
        try:
            model = self._load(BACKBONE)
        except UserError:
            raise UserError(f"{self.folder}: {BACKBONE} is damaged; fine-tune again.") from None
        if model.info.get("format") != FORMAT:
            raise UserError(f"{self.folder} was written by another version of labelfleet.")
        return model
