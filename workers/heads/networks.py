"""The trainable networks, as functions of a dictionary of weights.

Networks of one kind run as a stack, with a first axis for the units. They share no weight.
Nothing here draws from torch's global generator, which the threads of one process share.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim.adamw import adamw

Weights = dict[str, Tensor]
CONV_WIDTHS = (64, 128)


def initial_weights(
    kind: str, inputs: int, hidden: int, output_bias: Tensor, generator: torch.Generator
) -> Weights:
    """`inputs` is the number of features, or of pooled channels for the convolutional head."""
    weights: Weights = {}

    def add(name: str, shape: tuple[int, ...], deviation: float, units: int) -> None:
        weights[name] = torch.randn(shape, generator=generator, device=generator.device) * deviation
        weights[f"{name}_bias"] = torch.zeros(units, device=generator.device)

    if kind == "conv":
        first, second = CONV_WIDTHS
        add("spatial", (first, inputs, 3, 3), (9 * inputs) ** -0.5, first)
        add("pointwise", (first, second), (2 / first) ** 0.5, second)
        inputs = 2 * second
    add("hidden", (inputs, hidden), (3 * inputs) ** -0.5, hidden)
    add("output", (hidden, len(output_bias)), (3 * hidden) ** -0.5, len(output_bias))
    weights["output_bias"] += output_bias
    return weights


def stack(networks: Sequence[Weights]) -> Weights:
    """Output layers are padded with zeros to the widest."""
    stacked = {}
    for name in networks[0]:
        parts = [weights[name] for weights in networks]
        widest = max(part.shape[-1] for part in parts)
        stacked[name] = torch.stack([functional.pad(p, (0, widest - p.shape[-1])) for p in parts])
    return stacked


def unstack(stacked: Weights, place: int, outputs: int) -> Weights:
    weights = {name: weight[place] for name, weight in stacked.items()}
    return weights | {name: weights[name][..., :outputs] for name in ("output", "output_bias")}


def forward(weights: Weights, inputs: Tensor) -> Tensor:
    """One network's logits, from vectors (rows, width) or maps (rows, height, width, channels)."""
    return forward_stack({name: weight[None] for name, weight in weights.items()}, inputs)[0]


def forward_stack(
    weights: Weights, inputs: Tensor, dropout: float = 0.0, generator: torch.Generator | None = None
) -> Tensor:
    """(units, rows, outputs) logits. All units read the same rows, and drop the same neurons."""
    if "spatial" in weights:
        hidden = _linear(weights, "hidden", _convolve(weights, inputs))
    elif inputs.is_sparse_csr:
        cells, starts, values = inputs.col_indices(), inputs.crow_indices()[:-1], inputs.values()
        sums = functional.embedding_bag(
            cells,
            weights["hidden"].transpose(0, 1).flatten(1),
            starts,
            mode="sum",
            per_sample_weights=values,
        )
        biases = weights["hidden_bias"]
        hidden = (sums.unflatten(1, biases.shape) + biases).transpose(0, 1)
    else:
        hidden = _linear(weights, "hidden", inputs.expand(len(weights["hidden"]), -1, -1))
    hidden = hidden.relu_()
    if dropout:
        draws = torch.rand(hidden.shape[1:], generator=generator, device=hidden.device)
        hidden = hidden * draws.ge_(dropout).div_(1 - dropout)
    return _linear(weights, "output", hidden).float()


def _linear(weights: Weights, name: str, inputs: Tensor) -> Tensor:
    return torch.baddbmm(weights[f"{name}_bias"][:, None], inputs, weights[name])


def _convolve(weights: Weights, maps: Tensor) -> Tensor:
    """(units, rows, features). The units' filters lie side by side in one convolution."""
    filters, biases = weights["spatial"].flatten(0, 1), weights["spatial_bias"]
    maps = functional.conv2d(maps.permute(0, 3, 1, 2), filters, biases.flatten(), 2, padding=1)
    positions = maps.relu_().permute(0, 2, 3, 1).reshape(-1, *biases.shape).transpose(0, 1)
    positions = _linear(weights, "pointwise", positions).relu_().unflatten(1, (len(maps), -1))
    return torch.cat([positions.mean(2), positions.max(2).values], dim=2)


class AdamW:
    """torch's fused step without its optimizer class, whose first use imports a compiler: 5 s."""

    def __init__(self, weights: Weights, rate: float) -> None:
        self.weights, self.rate = {n: w.requires_grad_() for n, w in weights.items()}, rate
        self.means = [torch.zeros_like(weight) for weight in weights.values()]
        self.squares = [torch.zeros_like(weight) for weight in weights.values()]
        self.steps = [weight.new_zeros(()) for weight in weights.values()]

    def step(self, loss: Tensor) -> None:
        weights = list(self.weights.values())
        # The fused kernel reads memory in order, so a gradient must be laid out like its weight.
        gradients = [gradient.contiguous() for gradient in torch.autograd.grad(loss, weights)]
        with torch.no_grad():
            adamw(
                *(weights, gradients, self.means, self.squares, [], self.steps),
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=self.rate,
                weight_decay=0.01,
                eps=1e-8,
                maximize=False,
            )

    def keep(self, places: list[int]) -> None:
        """Go on with only these networks of a stack."""
        self.weights = {n: w.detach()[places].requires_grad_() for n, w in self.weights.items()}
        self.means = [mean[places] for mean in self.means]
        self.squares = [square[places] for square in self.squares]
