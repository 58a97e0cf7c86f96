"""A timm backbone whose last blocks learn, under a linear head."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn

from workers.errors import UserError
from workers.finetuning.pictures import by_shape
from workers.vision.backbones import DEPTHS, is_vgg, load_weights, takes_any_patch_grid
from workers.vision.preprocessing import Preprocessing

ROOT_FLOOR = 0.01


class Head(nn.Module):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.centre, self.factor = nn.Buffer(torch.zeros(width)), nn.Buffer(torch.ones(width))
        self.weight = nn.Parameter(torch.zeros(outputs, width))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, vectors: Tensor) -> Tensor:
        return torch.addmm(self.bias, (vectors - self.centre) * self.factor, self.weight.T)


class Network(nn.Module):
    """Pictures to float32 logits.

    It stays in evaluation mode. With batch norm's statistics fixed and no dropout, a picture's
    gradient depends neither on the rest of its batch nor on which worker has it.
    """

    def __init__(
        self,
        name: str,
        weights: Mapping[str, np.ndarray],
        preprocessing: Preprocessing,
        outputs: int,
    ) -> None:
        super().__init__()
        self.name, self.precision = name, torch.float32
        self.body: Any = _body(name, weights)
        self.mean, self.std = (
            nn.Buffer(255 * torch.tensor(values).view(1, 3, 1, 1))
            for values in (preprocessing.mean, preprocessing.std)
        )
        # A trial pass gives the width, and finds parameters that the output does not depend on.
        parameters = dict(self.body.requires_grad_().named_parameters())
        vector = self.vectors([np.zeros((preprocessing.size, preprocessing.size, 3), np.uint8)])
        gradients = torch.autograd.grad(vector.sum(), [*parameters.values()], allow_unused=True)
        used = {key for key, one in zip(parameters, gradients, strict=True) if one is not None}
        self.blocks = [
            kept for block in _blocks(self.body) if (kept := [k for k in block if k in used])
        ]
        self.body.requires_grad_(False)
        self.head = Head(vector.shape[1], outputs)

    def unfreeze(self, blocks: str) -> int:
        """Let the last `blocks` learn: a number, half or all. Returns the number."""
        total = len(self.blocks)
        count = {"half": max(1, total // 2), "all": total}.get(blocks) or int(blocks)
        if count > total:
            raise UserError(f"--blocks {blocks}: {self.name} has only {total}; write --blocks all.")
        for block in self.blocks[-count:]:
            for key in block:
                self.body.get_parameter(key).requires_grad_()
        return count

    def learning(self) -> dict[str, nn.Parameter]:
        return {key: one for key, one in self.named_parameters() if one.requires_grad}

    def vectors(self, pictures: Sequence[np.ndarray] | np.ndarray) -> Tensor:
        """(n, width) float32, from (height, width, 3) uint8 pictures of any shapes."""
        device, groups, found = self.mean.device, by_shape(pictures), []
        with torch.autocast(device.type, self.precision, self.precision != torch.float32):
            for alike in groups:
                pixels = torch.from_numpy(np.stack([pictures[place] for place in alike]))
                images = (pixels.to(device).permute(0, 3, 1, 2) - self.mean).div_(self.std)
                found.append(torch.cat(self._depths(images), 1))
        return torch.cat(found)[np.argsort(np.concatenate(groups))]

    def _depths(self, images: Tensor) -> list[Tensor]:
        """The vectors that `train` reads, so that the blocks learn what earlier ones lack."""
        body = self.body
        if is_vgg(self.name):
            stages, maps = [], images
            for layer in body.features:
                if isinstance(layer, nn.MaxPool2d):
                    stages.append(maps)
                maps = layer(maps)
        elif not hasattr(body, "forward_intermediates"):
            return [body.forward_head(body.forward_features(images), pre_logits=True).float()]
        elif (prefix := getattr(body, "num_prefix_tokens", None)) is not None:
            last, (maps,) = body.forward_intermediates(images, indices=1, norm=True)
            class_token = [last[:, 0].float()] if prefix else []
            return [*class_token, maps.mean((2, 3), dtype=torch.float32)]
        else:
            depths = min(DEPTHS, len(body.feature_info))
            stages = body.forward_intermediates(images, indices=depths, norm=True)[1]
        means = [maps.mean((2, 3), dtype=torch.float32) for maps in stages]
        # A signed root, but for its infinite slope at zero.
        return [mean * (mean.abs() + ROOT_FLOOR).rsqrt() for mean in means]

    def forward(self, pictures: Sequence[np.ndarray] | np.ndarray) -> Tensor:
        return self.head(self.vectors(pictures))


def _body(name: str, weights: Mapping[str, np.ndarray]) -> nn.Module:
    if is_vgg(name):
        with torch.device("meta"):
            body: Any = timm.create_model(name)
        body.pre_logits = body.head = nn.Identity()  # features never use the dense layers
    else:
        options: dict[str, Any] = {"dynamic_img_size": True} if takes_any_patch_grid(name) else {}
        body = timm.create_model(name, num_classes=0, **options)
    load_weights(body, {key: torch.tensor(array) for key, array in weights.items()}, name)
    return body.to(memory_format=torch.channels_last)


def _blocks(body: Any) -> list[list[str]]:
    """The names of each block's parameters, from the stem on, as timm divides the network."""
    groups = timm.models.group_parameters(body, body.group_matcher(coarse=False))
    return [groups[depth] for depth in sorted(groups)]
