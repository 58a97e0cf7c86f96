"""How a run remembers its backbones: hub weights by identity, and local ones by a copy."""

from dataclasses import asdict
from typing import Any

from orchestrator.features.weights import Pretrained, read_weights
from orchestrator.fingerprint import fingerprint
from orchestrator.runs.model_files import ModelFiles
from workers.errors import UserError
from workers.units import Model
from workers.vision.preprocessing import Preprocessing


def remember_backbone(backbone: Pretrained, precision: str, files: ModelFiles) -> dict[str, Any]:
    if not backbone.from_hub:
        files.save_model(backbone.digest, Model(backbone.weights))
    identity = {key: getattr(backbone, key) for key in ("name", "digest", "from_hub")}
    return identity | {"preprocessing": asdict(backbone.preprocessing), "precision": precision}


def recall_backbone(stored: dict[str, Any], files: ModelFiles) -> Pretrained:
    name, digest, settings = stored["name"], stored["digest"], stored["preprocessing"]
    weights = read_weights(name) if stored["from_hub"] else files.load_model(digest).arrays
    if fingerprint(weights) != digest:
        raise UserError(f"The weights of {name} are not those that this run was trained with.")
    colours = {key: tuple(settings[key]) for key in ("mean", "std")}
    return Pretrained(
        name, Preprocessing(**settings | colours), digest, weights, stored["from_hub"]
    )
