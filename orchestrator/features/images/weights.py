"""A backbone's weights and preprocessing, from the hub, a file or a fine-tuned folder."""

import difflib
import io
import os
import pickle
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors
import torch
from safetensors import torch as safetensors_torch

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.config.recipe import ImageFeatures
from labelfleet.orchestrator.features.images.backbone_folder import (
    BACKBONE,
    CHECKPOINT,
    SEEN_DIGESTS,
    SEEN_GROUPS,
    BackboneFolder,
)
from labelfleet.orchestrator.features.images.hub import (
    OPEN_CLIP,
    image_text_config,
    image_text_weights,
    model_file,
)
from labelfleet.orchestrator.features.images.picture_sizes import (
    image_text_preprocessing,
    timm_preprocessing,
)
from labelfleet.orchestrator.storage.fingerprint import fingerprint
from labelfleet.workers.errors import Option, UserError
from labelfleet.workers.units import Model
from labelfleet.workers.vision.backbones import is_vgg
from labelfleet.workers.vision.image_text import CONFIG, IMAGE_TOWER, is_open_clip
from labelfleet.workers.vision.preprocessing import Preprocessing

_BACKBONE, _WEIGHTS = Option("features.backbone"), Option("features.weights")


@dataclass(frozen=True)
class Pretrained:
    name: str
    preprocessing: Preprocessing
    digest: str
    weights: dict[str, np.ndarray]
    from_hub: bool
    # The images and groups whose labels shaped or chose fine-tuned weights.
    seen_digests: frozenset[str] = frozenset()
    seen_groups: frozenset[int] = frozenset()

    @property
    def has_text(self) -> bool:
        return CONFIG in self.weights


def load_pretrained(name: str, settings: ImageFeatures) -> Pretrained:
    """`name` is a timm model, an image-and-text model, or a folder that `finetune` wrote."""
    tuned = _fine_tuned(name, settings)
    if tuned:
        name, fit = tuned.info["name"], tuned.info["fit"]
        own = {"size": settings.size or tuned.info["size"]}
        if settings.fit == "auto" and fit != "stretch":  # which is the backbone's, not a setting
            own["fit"] = fit
        settings = settings.model_copy(update=own)
    if is_image_text_model(name):
        preprocessing = image_text_preprocessing(name, settings)
    else:
        config = _config(name)
        name = f"{name}.{config.tag}" if "." not in name and config.tag else name
        preprocessing = timm_preprocessing(name, config, settings)
    arrays = tuned.arrays if tuned else read_weights(name, settings.weights)
    weights = {key: array for key, array in arrays.items() if not key.startswith(".")}
    return Pretrained(
        name,
        preprocessing,
        fingerprint(weights),
        weights,
        from_hub=not tuned and settings.weights is None and not _is_model_folder(name),
        seen_digests=frozenset(bytes(arrays.get(SEEN_DIGESTS, b"")).decode().lower().split()),
        seen_groups=frozenset(map(int, arrays.get(SEEN_GROUPS, ()))),
    )


def _fine_tuned(name: str, settings: ImageFeatures) -> Model | None:
    folder = BackboneFolder(name)
    if folder.holds(BACKBONE):
        if settings.weights is not None:
            raise UserError(f"{name} holds its own weights; leave out ", _WEIGHTS, ".")
        return folder.backbone()
    if folder.holds(CHECKPOINT):
        raise UserError(f"The fine-tuning in {name} is unfinished; the same command resumes it.")
    is_path = "/" in name or (storage.is_folder(name) and not _is_timm_model(name))
    if is_path and not is_image_text_model(name):
        raise UserError(
            _BACKBONE,
            f": {name} is neither a timm model, such as resnet18.a1_in1k, nor an image-and-text "
            "model, such as google/siglip2-base-patch16-224, nor a folder that `finetune` wrote.",
        )
    return None


def _is_timm_model(name: str) -> bool:
    import timm  # takes seconds

    return bool(timm.is_model(name))


def _is_model_folder(name: str) -> bool:
    return "/" in name and any(os.path.isfile(f"{name}/{file}") for file in (CONFIG, OPEN_CLIP))


def is_image_text_model(name: str) -> bool:
    """Whether it names one on the hub, as OWNER/NAME, or the path of a folder that holds one."""
    is_repository = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not os.path.exists(name)
    return bool(is_repository) or _is_model_folder(name)


def _model_config(name: str) -> np.ndarray:
    file = OPEN_CLIP if is_open_clip(image_text_config(name)) else CONFIG
    return np.frombuffer(storage.read_bytes(model_file(name, file)), np.uint8)


def _config(name: str) -> Any:
    import timm

    try:
        config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # a known network with an unknown tag
        config = None
    if config is None:
        near = difflib.get_close_matches(name, timm.list_pretrained(), n=3, cutoff=0.4)
        advice = f"; did you mean {', '.join(near)}?" if near else "."
        raise UserError(_BACKBONE, f": timm has no model {name}{advice}")
    return config


def read_weights(name: str, file: str | None = None) -> dict[str, np.ndarray]:
    """The arrays that features depend on, from `file` or else the hub."""
    # VGG's dense layers are nine tenths of its file, and a text tower can be three quarters.
    config = {CONFIG: _model_config(name)} if is_image_text_model(name) else {}
    needed = IMAGE_TOWER if config else ("features.",) if is_vgg(name) else ("",)
    prefix = (*needed, SEEN_DIGESTS, SEEN_GROUPS)
    location = file or _download(name)
    if not storage.is_file(location):
        raise UserError(_WEIGHTS, f": there is no file {location}.")
    try:
        if not location.endswith(".safetensors"):
            tensors = torch.load(io.BytesIO(storage.read_bytes(location)), "cpu", weights_only=True)
        elif storage.is_uri(location):
            tensors = safetensors_torch.load(storage.read_bytes(location))
        else:
            with safetensors.safe_open(storage.absolute(location), "pt") as opened:
                keys = opened.keys()
                tensors = {key: opened.get_tensor(key) for key in keys if key.startswith(prefix)}
        return config | {
            key: (value.float() if value.is_floating_point() else value).detach().numpy()
            for key, value in tensors.items()
            if key.startswith(prefix)
        }
    except (
        safetensors.SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        AttributeError,
    ) as error:
        raise UserError(
            f"{location} holds no weights: give a .safetensors file or a saved state_dict."
        ) from error


def _download(name: str) -> str:
    if is_image_text_model(name):
        return image_text_weights(name)
    config = _config(name)
    if not config.hf_hub_id:
        raise UserError(f"The hub has no weights for {name}; give a file in ", _WEIGHTS, ".")
    return model_file(config.hf_hub_id, "model.safetensors")
