"""What a task finds when it starts: its threads, its device and its number format."""

import sys
from collections.abc import Callable
from typing import Any


def run_task(function: Callable[..., Any], threads: int, device: str, *arguments: Any) -> Any:
    """Call `function` as every engine does, so that all of them compute the same numbers."""
    if "torch" in sys.modules:  # table models may never need it
        torch = sys.modules["torch"]
        torch.set_num_threads(threads)
        torch.set_flush_denormal(True)
    return function(*arguments, device=device)


def has_cuda() -> bool:
    import torch

    return torch.cuda.is_available()


def fastest_precision(device: str) -> str:
    if device != "cpu":
        return "float16"
    import torch

    # Without these instructions bfloat16 is emulated, and slower than float32.
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return "bfloat16" if native else "float32"
