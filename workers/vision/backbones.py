"""Frozen networks, reduced to what the heads read: pooled vectors, and the last maps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from labelfleet.workers.errors import UserError
from labelfleet.workers.vision import vgg
from labelfleet.workers.vision.canvas import Canvas
from labelfleet.workers.vision.fake_quantization import fake_quantize
from labelfleet.workers.vision.image_text import CONFIG, ImageTower, image_tower

DEPTHS = 5


class Backbone(nn.Module, ABC):
    best_batch_pixels: int | None = None  # None: as many as suit the device

    def __init__(self) -> None:
        super().__init__()
        self.sides: dict[int, int] = {}

    def grid_side(self, size: int, images: Tensor, maps: Tensor) -> int:
        """The side of the maps of a square image of `size`, given any images and their maps."""
        if maps.ndim != 4:
            raise UserError("This backbone has no feature maps; set head.kind=kernel or dense.")
        if size not in self.sides:
            if max(images.shape[2:]) != size:
                maps = self(images.new_zeros(1, 3, size, size))[1]
            self.sides[size] = max(maps.shape[2:])
        return self.sides[size]

    @abstractmethod
    def forward(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """Float32 vectors (n, width) from several depths, and the last maps (n, c, h, w)."""

    def maps_on_black(self, images: Tensor, black: Tensor) -> Tensor:
        """The last maps alone, of squares whose margins have the colour `black` (1, 3, 1, 1)."""
        return self.forward(images)[1]


def is_vgg(name: str) -> bool:
    return name.split(".")[0] in ("vgg11", "vgg13", "vgg16", "vgg19")


def build_backbone(
    name: str, weights: Mapping[str, np.ndarray], precision: str, device: str, size: int = 224
) -> Backbone:
    """On torch. `size` is that of the pictures on which int8 ranges are measured."""
    model = load_network(name, weights).to(device)
    if is_vgg(name):
        return _Vgg(model.features, precision, device)
    if precision != "int8":
        return _Timm(model, getattr(torch, precision))
    fake_quantize(backbone := _Timm(model, torch.float32), size)
    return backbone


def load_network(name: str, weights: Mapping[str, np.ndarray]) -> Any:
    """The model without its classifier: frozen, float32, channels last."""
    model = image_tower(weights) if CONFIG in weights else timm_network(name)
    tensors = {key: torch.tensor(array) for key, array in weights.items()}
    for key, expected in model.state_dict().items():
        if key.endswith("num_batches_tracked"):
            tensors.setdefault(key, expected)
        elif key not in tensors or tensors[key].shape != expected.shape:
            raise UserError(f"The weights are not those of {name}: {key} is missing or misshapen.")
    model.load_state_dict(tensors, strict=False, assign=True)
    return model.float().eval().requires_grad_(False).to(memory_format=torch.channels_last)


def timm_network(name: str) -> Any:
    import timm  # takes seconds, which a backbone that is compiled already does not need

    if not is_vgg(name):
        options: dict[str, Any] = {"dynamic_img_size": True} if takes_any_patch_grid(name) else {}
        return timm.create_model(name, num_classes=0, **options)
    with torch.device("meta"):  # drawing the dense layers, which are not used, takes seconds
        model: Any = timm.create_model(name)
    model.pre_logits = model.head = nn.Identity()
    return model


def takes_any_patch_grid(name: str) -> bool:
    import timm

    family = timm.models.model_entrypoint(name).__module__.rpartition(".")[2]
    return family in ("vision_transformer", "deit", "eva")


def timm_depths(
    model: Any, images: Tensor, root: Callable[[Tensor], Tensor]
) -> tuple[list[Tensor], Tensor]:
    """As `Backbone.forward`. `root` is applied to the means of convolutional maps."""
    if isinstance(model, ImageTower):
        return model.depths(images)
    if not hasattr(model, "forward_intermediates"):
        last = model.forward_features(images)
        return [model.forward_head(last, pre_logits=True).float()], last
    # A transformer's last tokens already hold what its earlier ones do.
    prefix = getattr(model, "num_prefix_tokens", None)
    depths = min(DEPTHS, len(model.feature_info)) if prefix is None else 1
    try:
        last, stages = model.forward_intermediates(images, indices=depths, norm=True)
    except AssertionError:  # how the Hieras say that they have no norm for their stages
        last, stages = model.forward_intermediates(images, indices=depths)
    means = [maps.mean((2, 3), dtype=torch.float32) for maps in stages]
    if prefix is None:
        return [root(one) for one in means], stages[-1]
    return [last[:, 0].float(), *means] if prefix else means, stages[-1]


def _root(means: Tensor) -> Tensor:
    # Activations have long tails; their roots weigh weak and strong responses more evenly.
    return means.sign() * means.abs().sqrt()


class _Vgg(Backbone):
    def __init__(self, layers: nn.Sequential, precision: str, device: str) -> None:
        super().__init__()
        self.dtype = torch.float32 if precision == "int8" else getattr(torch, precision)
        groups = vgg.convolutions_by_stage(layers.to(self.dtype))
        self.stages = vgg.fastest_stages(groups, precision, device)
        self.reaches = [len(group) for group in groups]
        self.canvases: dict[tuple[Any, ...], Canvas] = {}

    def forward(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        means, maps = vgg.through(self.stages, images.to(self.dtype))
        return [_root(one) for one in means], maps

    def maps_on_black(self, images: Tensor, black: Tensor) -> Tensor:
        key = (images.shape[2:], *black.flatten().tolist())
        if (canvas := self.canvases.get(key)) is None:
            blank = black.to(self.dtype).expand(1, *images.shape[1:])
            canvas = Canvas(self.stages, self.reaches, blank)
            self.canvases = {key: canvas}  # only one is kept: at 800 px it holds 80 MB
        return canvas.maps(images.to(self.dtype))


class _Timm(Backbone):
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype = model, dtype

    def forward(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        with torch.autocast(images.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return timm_depths(self.model, images, _root)
