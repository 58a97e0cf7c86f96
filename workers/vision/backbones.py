"""Frozen timm networks, reduced to what the heads read: pooled vectors, and the last maps."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from workers.errors import UserError
from workers.vision.winograd import WinogradStage

DEPTHS = 5
# Values in a stage's input that a CPU works on at once. More would fall out of its cache.
CPU_STAGE_VALUES = 2**20


class Backbone(nn.Module, ABC):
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


def is_vgg(name: str) -> bool:
    return name.split(".")[0] in ("vgg11", "vgg13", "vgg16", "vgg19")


def build_backbone(
    name: str, weights: Mapping[str, np.ndarray], precision: str, device: str
) -> Backbone:
    tensors = {key: torch.tensor(array) for key, array in weights.items()}
    dtype = getattr(torch, precision)
    if is_vgg(name):
        with torch.device("meta"):  # drawing the dense layers, which are not used, takes seconds
            model: Any = timm.create_model(name)
        layers = nn.ModuleDict({"features": model.features})
        load_weights(layers, tensors, name)
        layers.to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return _Vgg(model.features, on_cpu=device == "cpu")
    options: dict[str, Any] = {"dynamic_img_size": True} if takes_any_patch_grid(name) else {}
    model = timm.create_model(name, num_classes=0, **options)
    load_weights(model, tensors, name)
    return _Timm(model.to(device, memory_format=torch.channels_last), dtype)


def takes_any_patch_grid(name: str) -> bool:
    family = timm.models.model_entrypoint(name).__module__.rpartition(".")[2]
    return family in ("vision_transformer", "deit", "eva")


def load_weights(model: nn.Module, tensors: dict[str, Tensor], name: str) -> None:
    for key, expected in model.state_dict().items():
        if key.endswith("num_batches_tracked"):
            tensors.setdefault(key, expected)
        elif key not in tensors or tensors[key].shape != expected.shape:
            raise UserError(f"The weights are not those of {name}: {key} is missing or misshapen.")
    model.load_state_dict(tensors, strict=False, assign=True)
    model.float().eval().requires_grad_(False)


def _pooled(maps: Tensor) -> Tensor:
    means = maps.mean((2, 3), dtype=torch.float32)
    # Activations have long tails; their roots weigh weak and strong responses more evenly.
    return means.sign() * means.abs().sqrt()


class _Vgg(Backbone):
    def __init__(self, layers: nn.Sequential, on_cpu: bool) -> None:
        super().__init__()
        self.on_cpu, self.dtype = on_cpu, next(layers.parameters()).dtype
        self.stages: list[nn.Module] = []
        for pools, stage in itertools.groupby(layers, lambda one: isinstance(one, nn.MaxPool2d)):
            if pools:
                continue
            if on_cpu and self.dtype == torch.float32:
                self.stages.append(WinogradStage([c for c in stage if isinstance(c, nn.Conv2d)]))
            else:
                self.stages.append(nn.Sequential(*stage))

    def forward(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        maps, vectors = images.to(self.dtype), []
        for stage in self.stages:
            means, halved = [], []
            for part in map(stage, self._parts(maps)):
                means.append(_pooled(part))
                halved.append(functional.max_pool2d(part, 2))
            vectors.append(torch.cat(means))
            maps = torch.cat(halved)
        return vectors, maps

    def _parts(self, maps: Tensor) -> Iterator[Tensor]:
        values = max(64, maps.shape[1]) * maps.shape[2] * maps.shape[3]
        yield from maps.split(max(1, CPU_STAGE_VALUES // values) if self.on_cpu else len(maps))


class _Timm(Backbone):
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype = model, dtype

    def forward(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        with torch.autocast(images.device.type, self.dtype, enabled=self.dtype != torch.float32):
            if not hasattr(self.model, "forward_intermediates"):
                last = self.model.forward_features(images)
                return [self.model.forward_head(last, pre_logits=True).float()], last
            # A transformer's last tokens already hold what its earlier ones do.
            prefix = getattr(self.model, "num_prefix_tokens", None)
            depths = min(DEPTHS, len(self.model.feature_info)) if prefix is None else 1
            last, stages = self.model.forward_intermediates(images, indices=depths, norm=True)
        if prefix is None:
            return [_pooled(maps) for maps in stages], stages[-1]
        class_token = [last[:, 0].float()] if prefix else []
        return [*class_token, stages[-1].mean((2, 3), dtype=torch.float32)], stages[-1]
