"""3x3 convolutions by Winograd's minimal filtering, for CPUs that compute in float32.

An m x m tile of outputs takes (m + 2)² multiplications a channel pair instead of 9m² (Lavin and
Gray, 2016), and oneDNN no longer ships the algorithm for CPUs. Activations stay in whatever order
the last product left them, as rows of pixels and a map from position to row, so that the one gather
that cuts the next layer's tiles also does the padding and the reordering.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

# For each side of a tile, where the polynomials are evaluated. Both round less than float16 does.
POINTS = {4: (0, 1, -1, 2, -0.5), 7: (0, 1, -1, 2, -2, 0.5, -0.5, -0.25)}
# Wider layers have small maps, which large tiles fit badly, and nine tenths of the weights, which
# large tiles would make nine times as large.
WIDEST_WITH_LARGE_TILES = 256
TILES_AT_ONCE = 200  # fewer would read the filters too often, and more would leave the cache


class WinogradStage:
    """Padded 3x3 convolutions, each followed by ReLU, as a `vgg.Stage`."""

    def __init__(self, convolutions: Sequence[nn.Conv2d]) -> None:
        # With few input channels the transforms cost more than they save.
        self.direct = convolutions[0] if convolutions[0].in_channels < 32 else None
        self.layers = [_Layer(conv) for conv in convolutions[self.direct is not None :]]

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if self.direct is not None:
            images = self.direct(images)
        count, channels, height, width = images.shape
        pixels = _pixels(count * height * width, channels)
        inside = pixels[1:].view(count, height, width, channels)
        torch.clamp_min(images.permute(0, 2, 3, 1), 0, out=inside)
        rows = torch.arange(1, len(pixels)).view(count, height, width)
        for layer in self.layers:
            pixels, rows = layer(pixels, rows)
        lines = functional.embedding_bag(rows.reshape(-1, width), pixels, mode="sum")
        return lines.view(count, height, -1).sum(1) / (height * width), _halved(pixels, rows)


class _Layer:
    def __init__(self, convolution: nn.Conv2d) -> None:
        outputs, inputs = convolution.weight.shape[:2]
        self.side = 7 if outputs <= WIDEST_WITH_LARGE_TILES else 4
        self.before = _evaluation(self.side, self.side + 2).inverse().T.float().contiguous()
        self.after = _evaluation(self.side, self.side).T.float().contiguous()
        taps = _evaluation(self.side, 3).float()
        self.filters = _empty((self.side + 2) ** 2, inputs, outputs)
        flat = convolution.weight.detach().permute(2, 3, 1, 0).reshape(9, -1)
        torch.mm(torch.kron(taps, taps), flat, out=self.filters.flatten(1))
        self.bias = 0 if convolution.bias is None else convolution.bias

    def __call__(self, pixels: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        (count, height, width), (products, inputs, outputs) = rows.shape, self.filters.shape
        m, n = self.side, self.side + 2
        down, across = -(-height // m), -(-width // m)
        padded = functional.pad(rows, (1, m * across + 1 - width, 1, m * down + 1 - height))
        tiles = padded.unfold(1, n, m).unfold(2, n, m).permute(3, 4, 0, 1, 2).reshape(products, -1)
        result = _pixels(m * m * tiles.shape[1], outputs)
        parts = tiles.tensor_split(-(-tiles.shape[1] // TILES_AT_ONCE), dim=1)
        one, other = _empty(2, parts[0].numel() * max(inputs, outputs))
        placed, start = [], 1
        for part in parts:
            size, stop = part.shape[1], start + m * m * part.shape[1]
            x = torch.index_select(pixels, 0, part.flatten(), out=_front(one, part.numel(), inputs))
            x = torch.mm(self.before, x.view(n, -1), out=_front(other, n, n * size * inputs))
            x = torch.matmul(self.before, x.view(n, n, -1), out=_front(one, n, n, size * inputs))
            x = x.view(products, size, inputs)
            x = torch.bmm(x, self.filters, out=_front(other, products, size, outputs))
            x[n + 1] += self.bias  # the product at (1, 1) reaches every output with weight one
            x = torch.mm(self.after, x.view(n, -1), out=_front(one, m, n * size * outputs))
            target = result[start:stop].view(m, m, -1)
            torch.matmul(self.after, x.view(m, n, -1), out=target).relu_()
            placed.append(torch.arange(start, stop).view(m * m, size))
            start = stop
        grid = torch.cat(placed, dim=1).view(m, m, count, down, across).permute(2, 3, 0, 4, 1)
        return result, grid.reshape(count, m * down, m * across)[:, :height, :width]


def _evaluation(side: int, terms: int) -> Tensor:
    """From a polynomial's coefficients to its values at the tile's points and at infinity."""
    finite = np.vander(np.array(POINTS[side], float), terms, increasing=True)
    return torch.from_numpy(np.vstack([finite, np.eye(terms)[-1]]))


def _halved(pixels: Tensor, rows: Tensor) -> Tensor:
    """(n, c, h / 2, w / 2) maxima."""
    corners = rows.unfold(1, 2, 2).unfold(2, 2, 2).flatten(3)
    first, *others = corners.flatten(0, 2).T.contiguous()
    largest, more = _empty(2, len(first), pixels.shape[1])
    torch.index_select(pixels, 0, first, out=largest)
    for corner in others:
        torch.maximum(largest, torch.index_select(pixels, 0, corner, out=more), out=largest)
    return largest.view(*corners.shape[:3], -1).permute(0, 3, 1, 2)


def _pixels(count: int, channels: int) -> Tensor:
    pixels = _empty(count + 1, channels)
    pixels[0] = 0  # what every position outside the image points to
    return pixels


def _empty(*shape: int) -> Tensor:
    # NumPy asks for huge pages. torch does not, and large maps then spend their time in faults.
    memory = torch.from_numpy(np.empty(math.prod(shape) + 16, np.float32))
    return _front(memory[-memory.data_ptr() % 64 // 4 :], *shape)  # from a cache line's start


def _front(memory: Tensor, *shape: int) -> Tensor:
    return memory[: math.prod(shape)].view(shape)
