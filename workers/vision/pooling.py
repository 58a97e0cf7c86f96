"""ChannelsMaxPooling (Tatusch, 2018): a sliding maximum over the channels of each position."""

from torch import Tensor


def channels_max_pool(maps: Tensor, window: int, stride: int) -> Tensor:
    """(..., channels) to (..., (channels - window) // stride + 1), without padding."""
    return maps.unfold(-1, window, stride).amax(-1)
