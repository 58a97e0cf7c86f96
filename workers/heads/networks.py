"""The trainable networks, as functions of a dictionary of weights.

Nothing here draws from torch's global generator, which the threads of one process share.
"""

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


def forward(
    weights: Weights, inputs: Tensor, dropout: float = 0.0, generator: torch.Generator | None = None
) -> Tensor:
    """Logits from vectors (rows, width) or maps (rows, height, width, channels)."""
    if "spatial" in weights:
        inputs = _convolve(weights, inputs)
    if inputs.is_sparse_csr:
        hidden = weights["hidden_bias"] + functional.embedding_bag(
            inputs.col_indices(),
            weights["hidden"],
            inputs.crow_indices()[:-1],
            mode="sum",
            per_sample_weights=inputs.values(),
        )
    else:
        hidden = torch.addmm(weights["hidden_bias"], inputs, weights["hidden"])
    hidden = hidden.relu_()
    if dropout:
        draws = torch.rand(hidden.shape, generator=generator, device=hidden.device)
        hidden = hidden * draws.ge_(dropout).div_(1 - dropout)
    return torch.addmm(weights["output_bias"], hidden, weights["output"]).float()


def _convolve(weights: Weights, maps: Tensor) -> Tensor:
    maps = functional.conv2d(
        maps.permute(0, 3, 1, 2), weights["spatial"], weights["spatial_bias"], stride=2, padding=1
    )
    positions = maps.relu_().permute(0, 2, 3, 1).flatten(1, 2)
    positions = (positions @ weights["pointwise"] + weights["pointwise_bias"]).relu_()
    return torch.cat([positions.mean(1), positions.max(1).values], dim=1)


class AdamW:
    """torch's fused step without its optimizer class, whose first use imports a compiler: 5 s."""

    def __init__(self, weights: list[Tensor], rate: float) -> None:
        self.weights, self.rate = [weight.requires_grad_() for weight in weights], rate
        self.means = [torch.zeros_like(weight) for weight in weights]
        self.squares = [torch.zeros_like(weight) for weight in weights]
        self.steps = [weight.new_zeros(()) for weight in weights]

    def step(self, loss: Tensor) -> None:
        # The fused kernel reads memory in order, so a gradient must be laid out like its weight.
        gradients = [gradient.contiguous() for gradient in torch.autograd.grad(loss, self.weights)]
        with torch.no_grad():
            adamw(
                *(self.weights, gradients, self.means, self.squares, [], self.steps),
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=self.rate,
                weight_decay=0.01,
                eps=1e-8,
                maximize=False,
            )
