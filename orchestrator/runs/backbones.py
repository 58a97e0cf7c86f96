"""How a run stores its backbones: hub weights by identity, and local ones by a copy."""

from dataclasses import asdict
from typing import Any

from labelfleet.orchestrator.features.images.weights import Pretrained, read_weights
from labelfleet.orchestrator.runs.model_files import ModelFiles
from labelfleet.orchestrator.storage.fingerprint import fingerprint
from labelfleet.workers.errors import UserError
from labelfleet.workers.units import Model
from labelfleet.workers.vision.preprocessing import Preprocessing


def save_backbone(backbone: Pretrained, precision: str, files: ModelFiles) -> dict[str, Any]:
    if not backbone.from_hub:
        files.save_model(backbone.digest, Model(backbone.weights))
    identity = {key: getattr(backbone, key) for key in ("name", "digest", "from_hub")}
    return identity | {"preprocessing": asdict(backbone.preprocessing), "precision": precision}


def load_backbone(stored: dict[str, Any], files: ModelFiles) -> Pretrained:
    name, digest, settings = stored["name"], stored["digest"], stored["preprocessing"]
    weights = read_weights(name) if stored["from_hub"] else files.load_model(digest).arrays
    if fingerprint(weights) != digest:
        raise UserError(f"The weights of {name} are not those that this run was trained with.")
    colours = {key: tuple(settings[key]) for key in ("mean", "std")}
    return Pretrained(
        name, Preprocessing(**settings | colours), digest, weights, stored["from_hub"]
    )
