"""A backbone's weights and preprocessing, from the hub, a file or a fine-tuned folder."""

import difflib
import io
import logging
import pickle
from dataclasses import dataclass
from typing import Any

import huggingface_hub
import numpy as np
import safetensors
import timm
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
from labelfleet.orchestrator.storage.fingerprint import fingerprint
from labelfleet.workers.errors import Option, UserError
from labelfleet.workers.units import Model
from labelfleet.workers.vision.backbones import is_vgg, takes_any_patch_grid
from labelfleet.workers.vision.preprocessing import Preprocessing

log = logging.getLogger(__name__)

# Some transformers were last tuned at 518 px, which costs five times as much for little gain.
LARGEST_DEFAULT_SIZE = 256
SHAPE_STEP = 16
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


def load_pretrained(name: str, settings: ImageFeatures) -> Pretrained:
    """`name` is a timm model, or a folder that `finetune` wrote."""
    tuned = _fine_tuned(name, settings)
    if tuned:
        name, fit = tuned.info["name"], tuned.info["fit"]
        own = {"size": settings.size or tuned.info["size"]}
        if settings.fit == "auto" and fit != "stretch":  # which is the backbone's, not a setting
            own["fit"] = fit
        settings = settings.model_copy(update=own)
    config = _config(name)
    if "." not in name and config.tag:
        name = f"{name}.{config.tag}"
    if settings.precision == "int8" and not is_vgg(name):
        raise UserError(
            Option("features.precision"), f": int8 is for VGG only; write auto for {name}."
        )
    preprocessing = _preprocessing(name, config, settings)
    arrays = tuned.arrays if tuned else read_weights(name, settings.weights)
    weights = {key: array for key, array in arrays.items() if not key.startswith(".")}
    return Pretrained(
        name,
        preprocessing,
        fingerprint(weights),
        weights,
        from_hub=not tuned and settings.weights is None,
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
    if not timm.is_model(name) and ("/" in name or storage.is_folder(name)):
        raise UserError(
            _BACKBONE,
            f": {name} is neither a timm model, such as resnet18.a1_in1k, "
            "nor a folder that `finetune` wrote.",
        )
    return None


def _config(name: str) -> Any:
    try:
        config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # a known network with an unknown tag
        config = None
    if config is None:
        near = difflib.get_close_matches(name, timm.list_pretrained(), n=3, cutoff=0.4)
        advice = f"; did you mean {', '.join(near)}?" if near else "."
        raise UserError(_BACKBONE, f": timm has no model {name}{advice}")
    return config


def _preprocessing(name: str, config: Any, settings: ImageFeatures) -> Preprocessing:
    own, fit, step = config.input_size[-1], settings.fit, SHAPE_STEP
    colours = (config.interpolation, tuple(config.mean), tuple(config.std))
    if takes_any_patch_grid(name):
        with torch.device("meta"):
            model: Any = timm.create_model(name)
        step = int(model.patch_embed.feat_ratio())
        fit = "scale" if fit == "auto" else fit  # a patch is too coarse for a small image
    elif config.fixed_input_size:
        if settings.size not in (None, own) or fit not in ("auto", "pad"):
            raise UserError(
                f"{name} reads only {own} x {own} pixels; leave out ",
                *(Option("features.size"), " and ", Option("features.fit"), "."),
            )
        return Preprocessing(own, "pad" if fit == "pad" else "stretch", 1, *colours)
    size = settings.size or min(own, LARGEST_DEFAULT_SIZE)
    return Preprocessing(size // step * step, "shrink" if fit == "auto" else fit, step, *colours)


def read_weights(name: str, file: str | None = None) -> dict[str, np.ndarray]:
    """The arrays that features depend on, from `file` or else the hub."""
    # VGG's dense layers are nine tenths of its file.
    prefix = ("features.", SEEN_DIGESTS, SEEN_GROUPS) if is_vgg(name) else ""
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
        return {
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
    config = _config(name)
    if not config.hf_hub_id:
        raise UserError(f"The hub has no weights for {name}; give a file in ", _WEIGHTS, ".")
    repository, file = config.hf_hub_id, "model.safetensors"
    cached = huggingface_hub.try_to_load_from_cache(repository, file)
    if isinstance(cached, str):  # asking the hub again would need the network
        return cached
    log.info("Downloading the weights of %s.", name)
    try:
        return str(huggingface_hub.hf_hub_download(repository, file))
    except OSError as error:
        raise UserError(
            f"Cannot download {repository} from the Hugging Face hub ({type(error).__name__}). "
            "Check the network, or give a local file in ",
            _WEIGHTS,
            ".",
        ) from error
