"""3x3 convolutions by Winograd's F(4x4, 3x3), for CPUs that compute in float32.

A 4x4 tile of outputs takes 36 multiplications a channel pair instead of 144 (Lavin and Gray,
2016), and oneDNN no longer ships the algorithm for CPUs. Activations stay in whatever order the
last product left them, as rows of pixels and a map from position to row, so that the one gather
that cuts the next layer's tiles also does the padding and the reordering.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

_INPUT = torch.tensor(
    [
        [4.0, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_FILTER = (
    torch.tensor([[6.0, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
)
_OUTPUT = torch.tensor(
    [[1.0, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)
# This product reaches all 16 outputs with weight one, so the bias is added to it alone.
_BIAS_PRODUCT = 7


class WinogradStage(nn.Module):
    """Padded 3x3 convolutions, each followed by ReLU: (n, c, h, w) to (n, k, h, w)."""

    def __init__(self, convolutions: Sequence[nn.Conv2d]) -> None:
        super().__init__()
        # With few input channels the transforms cost more than they save.
        self.direct = convolutions[0] if convolutions[0].in_channels < 32 else None
        self.layers = [
            (_transform_filters(conv.weight.detach()), conv.bias)
            for conv in convolutions[self.direct is not None :]
        ]

    def forward(self, images: Tensor) -> Tensor:
        if self.direct is not None:
            images = self.direct(images).relu_()
        count, channels, height, width = images.shape
        pixels = images.new_empty(count * height * width + 1, channels)
        pixels[0] = 0  # what every position outside the image points to
        pixels[1:].view(count, height, width, channels).copy_(images.permute(0, 2, 3, 1))
        rows = torch.arange(1, len(pixels)).view(count, height, width)
        for filters, bias in self.layers:
            pixels, rows = _convolve(pixels, rows, filters, bias)
        ordered = pixels.index_select(0, rows.reshape(-1))
        return ordered.view(count, height, width, -1).permute(0, 3, 1, 2)


def _transform_filters(weight: Tensor) -> Tensor:
    """(k, c, 3, 3) to (36, c, k)."""
    outputs, inputs = weight.shape[:2]
    flat = weight.permute(2, 3, 1, 0).reshape(9, -1)
    return (torch.kron(_FILTER, _FILTER) @ flat).view(36, inputs, outputs)


def _convolve(
    pixels: Tensor, rows: Tensor, filters: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    count, height, width = rows.shape
    _, inputs, outputs = filters.shape
    down, across = -(-height // 4), -(-width // 4)
    padded = functional.pad(rows, (1, 4 * across + 1 - width, 1, 4 * down + 1 - height))
    tiles = padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(3, 4, 0, 1, 2).reshape(36, -1)
    result = pixels.new_empty(16 * tiles.shape[1] + 1, outputs)
    result[0] = 0
    # Narrow layers are bound by memory and want chunks that fit the cache; wide ones are bound
    # by reading their filters and want many tiles for each reading.
    chunk = inputs // 2 if inputs <= 128 else inputs
    placed, start = [], 1
    for part in tiles.split(chunk, dim=1):
        size = part.shape[1]
        values = pixels.index_select(0, part.reshape(-1))
        values = _INPUT @ (_INPUT @ values.view(6, -1)).view(6, 6, -1)
        products = torch.bmm(values.view(36, size, inputs), filters)
        if bias is not None:
            products[_BIAS_PRODUCT] += bias
        target = result[start : start + 16 * size].view(4, 4, -1)
        torch.matmul(_OUTPUT, (_OUTPUT @ products.view(6, -1)).view(4, 6, -1), out=target).relu_()
        placed.append(torch.arange(start, start + 16 * size).view(16, size))
        start += 16 * size
    grid = torch.cat(placed, dim=1).view(4, 4, count, down, across).permute(2, 3, 0, 4, 1)
    return result, grid.reshape(count, 4 * down, 4 * across)[:, :height, :width]
