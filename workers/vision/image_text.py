"""The image tower of an image-and-text model, such as SigLIP or CLIP, from transformers."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# The model's config.json, as bytes among its weights, so that a worker needs no download.
CONFIG = "config.json"
MODEL_TYPES = ("siglip", "clip")
IMAGE_TOWER = ("vision_model.", "visual_projection.")


def is_image_text(weights: Mapping[str, np.ndarray]) -> bool:
    return CONFIG in weights


def model_config(weights: Mapping[str, np.ndarray]) -> Any:
    from transformers import AutoConfig, logging  # takes seconds

    logging.set_verbosity_error()  # it warns of settings that only training would use
    logging.disable_progress_bar()
    return AutoConfig.for_model(**json.loads(weights[CONFIG].tobytes()))


class ImageTower(nn.Module):
    """Its parameters are named as in the whole model's file, and lie on the meta device."""

    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        from transformers import AutoModel

        with torch.device("meta"):
            whole = AutoModel.from_config(model_config(weights))
        self.vision_model, self.has_class_token = (
            whole.vision_model,
            hasattr(whole, "visual_projection"),
        )
        self.visual_projection = getattr(whole, "visual_projection", nn.Identity())
        embeddings = self.vision_model.embeddings
        embeddings.position_ids = torch.arange(embeddings.num_positions)[None]  # in no file

    def depths(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """The vector that texts are compared with, and the mean patch token; and the patches."""
        output = self.vision_model(pixel_values=images)
        patches = output.last_hidden_state[:, int(self.has_class_token) :]
        side = self.vision_model.config.image_size // self.vision_model.config.patch_size
        vectors = [self.visual_projection(output.pooler_output).float(), patches.float().mean(1)]
        return vectors, patches.unflatten(1, (side, side)).permute(0, 3, 1, 2)

    def group_matcher(self, coarse: bool) -> dict[str, Any]:
        """The blocks, from the stem on, in the form that timm's models give."""
        return {
            "stem": r"^vision_model\.(?:embeddings|pre_)",
            "blocks": [(r"^vision_model\.encoder\.layers\.(\d+)", None), (r"", (99999,))],
        }
