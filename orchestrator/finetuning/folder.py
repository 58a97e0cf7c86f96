"""The folder of a fine-tuned backbone. Each file appears whole, and the backbone comes last."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from orchestrator import storage
from orchestrator.runs.folder import exclusive
from orchestrator.runs.model_files import ModelFiles
from workers.errors import UserError
from workers.units import Model

log = logging.getLogger(__name__)

FORMAT = 1
BACKBONE, CHECKPOINT, SUMMARY = "backbone.safetensors", "checkpoint.safetensors", "summary.json"
# Arrays beside the weights, so that no copy of the file forgets which rows it has seen.
SEEN_DIGESTS, SEEN_GROUPS = ".seen_digests", ".seen_groups"


class BackboneFolder:
    def __init__(self, folder: storage.Location) -> None:
        self.folder = storage.absolute(folder)

    def holds(self, file: str) -> bool:
        return storage.is_file(storage.join(self.folder, file))

    def _save(self, file: str, model: Model) -> None:
        ModelFiles(self.folder).save_model(file.removesuffix(".safetensors"), model, part="")

    def _load(self, file: str) -> Model:
        return ModelFiles(self.folder).load_model(file.removesuffix(".safetensors"), part="")

    def save_checkpoint(self, name: str, state: Model) -> None:
        self._save(CHECKPOINT, Model(state.arrays, state.info | {"fingerprint": name}))

    def checkpoint(self, name: str, overwrite: bool) -> Model | None:
        """The last checkpoint, if its data and settings have the fingerprint `name`."""
        if not self.holds(CHECKPOINT):
            return None
        try:
            state = self._load(CHECKPOINT)
        except UserError:
            log.warning("The checkpoint in %s is damaged; starting again.", self.folder)
            return None
        if state.info.get("fingerprint") == name:
            return state
        if not overwrite:
            raise UserError(
                f"{self.folder} holds an unfinished fine-tuning of other data or settings. Repeat "
                "its command to resume it, or add --overwrite to start again."
            )
        return None

    def finish(self, backbone: Model, summary: dict[str, Any]) -> None:
        text = json.dumps(summary, indent=1)
        storage.write_bytes(storage.join(self.folder, SUMMARY), text.encode())
        self._save(BACKBONE, Model(backbone.arrays, backbone.info | {"format": FORMAT}))
        for name in storage.list_files(self.folder):
            if name == CHECKPOINT or _is_partial(name):
                storage.delete(storage.join(self.folder, name))

    def backbone(self) -> Model:
        try:
            model = self._load(BACKBONE)
        except UserError:
            raise UserError(f"{self.folder}: {BACKBONE} is damaged; fine-tune again.") from None
        if model.info.get("format") != FORMAT:
            raise UserError(f"{self.folder} was written by another version of labelfleet.")
        return model


@contextmanager
def claim_folder(out: storage.Location, overwrite: bool) -> Iterator[BackboneFolder]:
    files = BackboneFolder(out)
    if storage.is_file(files.folder):
        raise UserError(f"--out {out} is a file; name a folder.")
    with exclusive(files.folder):
        if files.holds(BACKBONE) and not overwrite:
            raise UserError(f"{out} holds a fine-tuned backbone; add --overwrite to replace it.")
        if not files.holds(BACKBONE) and not files.holds(CHECKPOINT):
            for name in storage.list_files(files.folder, recursive=True):
                if not (_is_partial(name) or name.startswith(".") or name.endswith(".log")):
                    raise UserError(f"--out {out} holds other files ({name}); name a new folder.")
        yield files


def _is_partial(name: str) -> bool:
    ours = name.startswith((BACKBONE, CHECKPOINT, SUMMARY))
    return ours and name.endswith(storage.PARTIAL_SUFFIX)
