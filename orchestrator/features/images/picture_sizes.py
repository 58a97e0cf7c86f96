"""The sizes at which a backbone reads pictures, as far as the settings and a dry run allow."""

import functools
import json
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from PIL import Image

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.config.recipe import ImageFeatures
from labelfleet.orchestrator.features.images.hub import image_text_config, model_file
from labelfleet.workers.errors import Option, UserError
from labelfleet.workers.vision.backbones import (
    is_vgg,
    takes_any_patch_grid,
    timm_depths,
    timm_network,
)
from labelfleet.workers.vision.image_text import is_open_clip
from labelfleet.workers.vision.preprocessing import Preprocessing

# Some transformers were last tuned at 518 px, which costs five times as much for little gain.
LARGEST_DEFAULT_SIZE = 256
SHAPE_STEP = 16


def timm_preprocessing(name: str, config: Any, settings: ImageFeatures) -> Preprocessing:
    """The most flexible that the network runs on."""
    reason = None
    for preprocessing in _candidates(name, config, settings):
        if is_vgg(name) or not (reason := _dry_run(name, tuple(preprocessing.sample_shapes()))):
            return preprocessing
    sized = " at this size and fit" if settings.size or settings.fit != "auto" else ""
    raise UserError(Option("features.backbone"), f": {name} cannot be used{sized}: {reason}")


def image_text_preprocessing(name: str, settings: ImageFeatures) -> Preprocessing:
    if is_open_clip(config := image_text_config(name)):
        own, side = config["preprocess_cfg"], config["model_cfg"]["vision_cfg"]["image_size"]
        colours, interpolation = (
            (tuple(own["mean"]), tuple(own["std"])),
            own.get("interpolation", "bicubic"),
        )
    else:
        own = json.loads(storage.read_bytes(model_file(name, "preprocessor_config.json")))
        size = own.get("crop_size") or own["size"]
        side = size if isinstance(size, int) else size["height"]
        colours = (tuple(own["image_mean"]), tuple(own["image_std"]))
        interpolation = Image.Resampling(own["resample"]).name.lower()
    return _one_size(name, Preprocessing(side, "stretch", 1, interpolation, *colours), settings)


def _one_size(name: str, own: Preprocessing, settings: ImageFeatures) -> Preprocessing:
    """Among several backbones, the settings are for those that can follow them."""
    differs = settings.size not in (None, own.size) or settings.fit not in ("auto", "pad")
    if differs and len(settings.backbone) == 1:
        raise UserError(
            f"{name} reads only {own.size} x {own.size} pixels; leave out ",
            *(Option("features.size"), " and ", Option("features.fit"), "."),
        )
    return replace(own, fit="pad") if settings.fit == "pad" else own


def _candidates(name: str, config: Any, settings: ImageFeatures) -> Iterator[Preprocessing]:
    colours = (config.interpolation, tuple(config.mean), tuple(config.std))
    native = Preprocessing(config.input_size[-1], "stretch", 1, *colours)
    fit, steps = settings.fit, [SHAPE_STEP, 2 * SHAPE_STEP]
    if takes_any_patch_grid(name):
        steps = [int(_network(name).patch_embed.feat_ratio())]
        fit = "scale" if fit == "auto" else fit  # a patch is too coarse for a small image
    elif config.fixed_input_size:
        yield _one_size(name, native, settings)
        return
    size = settings.size or min(native.size, LARGEST_DEFAULT_SIZE)
    for step in steps:
        yield Preprocessing(size // step * step, "shrink" if fit == "auto" else fit, step, *colours)
    if settings.fit == "auto":
        yield replace(native, size=settings.size or native.size)


@functools.lru_cache(1)
def _network(name: str, device: str = "meta") -> Any:
    with torch.device(device), torch.random.fork_rng([]):
        return timm_network(name).eval()


@functools.cache
def _dry_run(name: str, shapes: tuple[tuple[int, int], ...], device: str = "meta") -> str | None:
    """Why the network fails on one of `shapes`, if it does. The meta device computes nothing."""
    try:
        with warnings.catch_warnings(action="ignore"), torch.device(device), torch.no_grad():
            for shape in shapes:
                images = torch.zeros(1, 3, *shape)
                vectors, _ = timm_depths(_network(name, device), images, torch.abs)
                torch.cat(vectors, 1).view(1, sum(vector.shape[1] for vector in vectors))
    except Exception as error:  # timm's networks raise many types
        if device == "meta" and "meta" in str(error).lower():  # the network reads its values
            return _dry_run(name, shapes, "cpu")
        return " ".join(str(error).split())[:200] or type(error).__name__
    return None
