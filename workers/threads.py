"""The threads of a task. An engine grants them as the limit of the BLAS library."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def granted_threads() -> int:
    return min((library["num_threads"] for library in _blas().info()), default=1)


def one_thread(wanted: bool) -> AbstractContextManager[Any]:
    """For small products: further threads slow them, and then spin on cores that units need.

    The limit holds for the whole process, so only a task that runs alone may set it.
    """
    return _blas().limit(limits=1) if wanted else nullcontext()
