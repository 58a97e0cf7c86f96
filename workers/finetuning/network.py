"""A timm backbone whose last blocks learn, under linear heads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn

from labelfleet.workers.errors import UserError
from labelfleet.workers.finetuning.pictures import by_shape
from labelfleet.workers.vision import vgg
from labelfleet.workers.vision.backbones import is_vgg, load_network, timm_depths
from labelfleet.workers.vision.preprocessing import Preprocessing

ROOT_FLOOR = 0.01
MOMENTUM = 0.1
LENGTH = 4.0  # of a head's input; with a longer one the head fits so fast that blocks learn little


class Head(nn.Module):
    """Linear maps from spans of the standardized vector. The first span is all of it."""

    def __init__(self, spans: Sequence[slice], outputs: int) -> None:
        super().__init__()
        self.spans, self.width = spans, spans[0].stop
        self.norm = nn.BatchNorm1d(self.width, eps=1e-3, affine=False)
        self.weights = nn.ParameterList(torch.zeros(outputs, s.stop - s.start) for s in spans)
        self.biases = nn.Parameter(torch.zeros(len(spans), outputs))

    def forward(self, vectors: Tensor, dropout: np.ndarray | None = None) -> Tensor:
        """(spans, n, outputs) logits. `dropout` (n, width) multiplies the standardized vectors."""
        inputs = self.norm(vectors)
        if dropout is not None:
            inputs = inputs * torch.from_numpy(dropout).to(inputs.device)
        maps = zip(self.spans, self.weights, self.biases, strict=True)
        return torch.stack(
            [
                torch.addmm(bias, inputs[:, span], weight.T, alpha=LENGTH / weight.shape[1] ** 0.5)
                for span, weight, bias in maps
            ]
        )


class Network(nn.Module):
    """Pictures to float32 logits.

    `train` weighs the vectors of all depths alike. So each depth that learns has a head of its
    own beside the joint one, and must tell the labels apart by itself.
    """

    def __init__(
        self,
        name: str,
        weights: Mapping[str, np.ndarray],
        preprocessing: Preprocessing,
        blocks: str,
        outputs: int,
    ) -> None:
        super().__init__()
        self.name, self.precision = name, torch.float32
        self.body = load_network(name, weights)
        self.mean, self.std = (
            nn.Buffer(255 * torch.tensor(values).view(1, 3, 1, 1))
            for values in (preprocessing.mean, preprocessing.std)
        )
        example = torch.zeros(1, 3, preprocessing.size, preprocessing.size)
        self.blocks = self._used_blocks(example)
        self.unfrozen = self._unfreeze(blocks)
        depths = self._depths(example)
        ends = np.cumsum([vector.shape[1] for vector in depths]).tolist()
        own = [
            slice(end - vector.shape[1], end)
            for vector, end in zip(depths, ends, strict=True)
            if vector.requires_grad and len(depths) > 1
        ]
        self.head = Head([slice(0, ends[-1]), *own], outputs).eval()
        self.batch_norms = {
            key: module
            for key, module in self.body.named_modules(prefix="body")
            if isinstance(module, nn.BatchNorm2d) and module.affine and module.weight.requires_grad
        }

    def _used_blocks(self, example: Tensor) -> list[list[str]]:
        """Without the parameters that no vector depends on: workers would wait for them."""
        parameters = dict(self.body.requires_grad_().named_parameters())
        total = torch.cat(self._depths(example), 1).sum()
        gradients = torch.autograd.grad(total, [*parameters.values()], allow_unused=True)
        self.body.requires_grad_(False)
        used = {key for key, one in zip(parameters, gradients, strict=True) if one is not None}
        return [kept for block in _blocks(self.body) if (kept := [k for k in block if k in used])]

    def _unfreeze(self, blocks: str) -> int:
        total = len(self.blocks)
        count = {"auto": max(1, 2 * total // 3), "all": total}.get(blocks) or int(blocks)
        if count > total:
            raise UserError(f"--blocks {blocks}: {self.name} has only {total}; write --blocks all.")
        for block in self.blocks[-count:]:
            for key in block:
                self.body.get_parameter(key).requires_grad_()
        return count

    def learning(self) -> dict[str, nn.Parameter]:
        return {key: one for key, one in self.named_parameters() if one.requires_grad}

    def changing(self) -> dict[str, Tensor]:
        """The learning parameters, and the statistics that follow the data."""
        norms = self.batch_norms | {"head.norm": self.head.norm}
        buffers = {k: one for key, norm in norms.items() for k, one in norm.named_buffers(key)}
        return {**self.learning(), **buffers}

    @contextmanager
    def training_batch_norms(self) -> Iterator[Callable[[float], None]]:
        """Batch norm's training mode for the blocks that learn, and a setter of its momentum."""
        norms = [*self.batch_norms.values(), self.head.norm]

        def set_momentum(value: float) -> None:
            for norm in norms:
                norm.momentum = value

        set_momentum(MOMENTUM)
        nn.ModuleList(norms).train()
        try:
            yield set_momentum
        finally:
            nn.ModuleList(norms).eval()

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
        """The vectors that `train` reads, in a form that can be differentiated."""
        if not is_vgg(self.name):
            return timm_depths(self.body, images, _smooth_root)[0]
        stages = map(vgg.plain_stage, vgg.convolutions_by_stage(self.body.features))
        return [_smooth_root(means) for means in vgg.through(stages, images)[0]]

    def forward(self, pictures: Sequence[np.ndarray], dropout: np.ndarray | None = None) -> Tensor:
        return self.head(self.vectors(pictures), dropout)


def _smooth_root(means: Tensor) -> Tensor:
    """A signed square root, smoothed so that its gradient at zero is finite."""
    return means * (means.abs() + ROOT_FLOOR).rsqrt()


def _blocks(body: Any) -> list[list[str]]:
    """The names of each block's parameters, from the stem on, as timm divides the network."""
    groups = timm.models.group_parameters(body, body.group_matcher(coarse=False))
    return [groups[depth] for depth in sorted(groups)]
