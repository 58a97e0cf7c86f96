"""The image tower of an image-and-text model, such as SigLIP or CLIP.

A model is in the format of transformers or in that of OpenCLIP. Both are slow to import.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from labelfleet.workers.errors import UserError

# The model's configuration file, as bytes among its weights, so that a worker needs no download.
CONFIG = "config.json"
IMAGE_TOWER = ("vision_model.", "visual_projection.", "visual.")


def model_config(weights: Mapping[str, np.ndarray]) -> dict[str, Any]:
    return dict(json.loads(weights[CONFIG].tobytes()))


def is_open_clip(config: Mapping[str, Any]) -> bool:
    return "model_cfg" in config


def is_supported(config: Mapping[str, Any]) -> bool:
    if not is_open_clip(config):
        return config.get("model_type") in ("siglip", "clip")
    vision, text = (config["model_cfg"].get(part, {}) for part in ("vision_cfg", "text_cfg"))
    is_plain = not {"timm_model_name", "hf_model_name", "hf_tokenizer_name"} & {*vision, *text}
    return is_plain and isinstance(vision.get("layers"), int)


def transformers_config(config: Mapping[str, Any]) -> Any:
    from transformers import AutoConfig, logging

    logging.set_verbosity_error()  # it warns of settings that only training would use
    logging.disable_progress_bar()
    return AutoConfig.for_model(**config)


def open_clip_model(config: Mapping[str, Any]) -> Any:
    try:
        import open_clip
    except ImportError:
        raise UserError(
            "This backbone needs OpenCLIP: pip install 'labelfleet[openclip]'."
        ) from None
    return open_clip.CLIP(**config["model_cfg"])


def image_tower(weights: Mapping[str, np.ndarray]) -> "ImageTower":
    """Its parameters are named as in the whole model's file, and lie on the meta device."""
    config = model_config(weights)
    with torch.device("meta"):
        return _OpenClipTower(config) if is_open_clip(config) else _TransformersTower(config)


class ImageTower(nn.Module, ABC):
    @abstractmethod
    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The vector that texts are compared with, and the (n, patches, width) patch tokens."""

    def depths(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """As `Backbone.forward`."""
        vector, patches = self(images)
        side = round(int(patches.shape[1]) ** 0.5)
        maps = patches.unflatten(1, (side, side)).permute(0, 3, 1, 2)
        return [vector.float(), patches.float().mean(1)], maps

    def group_matcher(self, coarse: bool) -> dict[str, Any]:
        """The blocks, from the stem on, in the form that timm's models give."""
        return {
            "stem": r"^vis\w+\.(?:\w*embedding|pre_|conv1|ln_pre)",
            "blocks": [(r"^.*\.(?:layers|resblocks)\.(\d+)", None), (r"", (99999,))],
        }


class _TransformersTower(ImageTower):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        from transformers import AutoModel

        whole = AutoModel.from_config(transformers_config(config))
        self.vision_model, self.class_tokens = (
            whole.vision_model,
            int(config["model_type"] == "clip"),
        )
        self.visual_projection = getattr(whole, "visual_projection", nn.Identity())
        embeddings = self.vision_model.embeddings  # no file holds its positions
        embeddings.position_ids = torch.arange(embeddings.num_positions, device="cpu")[None]

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        output = self.vision_model(pixel_values=images)
        patches = output.last_hidden_state[:, self.class_tokens :]
        return self.visual_projection(output.pooler_output), patches


class _OpenClipTower(ImageTower):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.visual = open_clip_model(config).visual
        self.visual.output_tokens = True

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        vector, patches = self.visual(images)
        return vector, patches
