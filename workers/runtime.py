"""What a task finds when it starts: its threads, its device and its number format."""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from labelfleet.workers.errors import UserError

LESS_MEMORY = (
    "Use a machine with more, or lower head.batch_size, head.landmarks, clusters.pack or "
    "features.size."
)


class OutOfMemory(UserError):
    """A task could not get the memory that it needs."""


def run_task(function: Callable[..., Any], threads: int, device: str, *arguments: Any) -> Any:
    """Call `function` as every engine does, so that all of them compute the same numbers."""
    if device == "cuda":
        with _starting_cuda:
            _start_cuda()
    torch = sys.modules.get("torch")  # table models may never need it
    if torch:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(True)
    try:
        return function(*arguments, device=device)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
    finally:
        if torch:  # this may be the thread of a user's own program
            torch.set_flush_denormal(False)
    # Raised out here, so that no traceback keeps the failed task's tensors alive.
    raise OutOfMemory(f"A task ran out of memory on the {device} device. {LESS_MEMORY}")


_starting_cuda = threading.Lock()


@functools.cache
def _start_cuda() -> None:
    import torch

    # cuDNN would round float32 to TF32, and its features would differ from a CPU's.
    torch.backends.cudnn.allow_tf32 = False
    # The first call loads the linear algebra library, which fails if two threads do it at once.
    torch.linalg.cholesky_ex(torch.ones(1, 1, device="cuda"))


def is_out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator and some CUDA libraries raise a plain RuntimeError.
    signs = ("out of memory", "can't allocate memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def has_cuda() -> bool:
    if "torch" not in sys.modules:  # importing it takes seconds, and a driver library is quick
        try:
            ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        except OSError:
            return False
    import torch

    return torch.cuda.is_available()


class CpuFormats(NamedTuple):
    """Which number formats beat float32 on a CPU."""

    bfloat16: bool  # without its instructions it is emulated, and slower
    int8: bool  # without VNNI it loses to Winograd's float32, and AMX favours bfloat16


def cpu_formats() -> CpuFormats:
    import torch

    has = torch.cpu.get_capabilities().get
    bfloat16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return CpuFormats(bfloat16, bool(has("avx512_vnni") or has("avx_vnni")) and not has("amx_tile"))


def fastest_precision(device: str, formats: CpuFormats | None = None) -> str:
    """Among the floating-point formats. `formats` default to those of this machine."""
    if device != "cpu":
        return "float16"
    return "bfloat16" if (formats or cpu_formats()).bfloat16 else "float32"
