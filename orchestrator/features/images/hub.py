"""A model's files, from the Hugging Face hub or a local folder."""

import json
import logging
import os
from contextlib import suppress
from typing import Any

import huggingface_hub

from labelfleet.orchestrator import storage
from labelfleet.workers.errors import Option, UserError
from labelfleet.workers.vision.image_text import CONFIG, is_open_clip, is_supported

log = logging.getLogger(__name__)

OPEN_CLIP = "open_clip_config.json"


def model_file(repository: str, file: str) -> str:
    if os.path.isdir(repository):
        return os.path.join(repository, file)
    cached = huggingface_hub.try_to_load_from_cache(repository, file)
    if isinstance(cached, str):  # asking the hub again would need the network
        return cached
    log.info("Downloading %s of %s.", file, repository)
    try:
        return str(huggingface_hub.hf_hub_download(repository, file))
    except OSError as error:
        raise UserError(
            f"{repository} is no local folder, and the Hugging Face hub did not give its {file} "
            f"({type(error).__name__}). Check the name and the network, or give a local file in ",
            *(Option("features.weights"), "."),
        ) from error


def image_text_config(name: str) -> dict[str, Any]:
    """The configuration of an image-and-text model, in the format of its library."""
    try:
        config = _read(name, CONFIG)
    except (UserError, FileNotFoundError):
        config = _read(name, OPEN_CLIP)
    if "model_type" not in config and not is_open_clip(config):
        with suppress(UserError, FileNotFoundError):
            config = _read(name, OPEN_CLIP)
    if not is_supported(config):
        raise UserError(
            Option("features.backbone"),
            f": {name} is neither a SigLIP or CLIP of transformers, nor a plain vision transformer "
            "of OpenCLIP. A timm model goes by its name alone, such as resnet18.a1_in1k.",
        )
    return config


def image_text_weights(name: str) -> str:
    return model_file(
        name, "open_clip_" * is_open_clip(image_text_config(name)) + "model.safetensors"
    )


def _read(name: str, file: str) -> dict[str, Any]:
    return dict(json.loads(storage.read_bytes(model_file(name, file))))
