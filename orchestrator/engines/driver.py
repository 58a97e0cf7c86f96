"""What Ray must leave alone in the process that drives it."""

import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock


@contextmanager
def own_stdout_and_sigterm() -> Iterator[None]:
    """Connect to Ray in here."""
    from ray._private import ray_constants, utils, worker

    plain = worker.print_worker_logs

    def on_stderr(data: Any, _: Any, ignore_prefix: bool = False) -> None:
        plain(data, sys.stderr, ignore_prefix)

    with ExitStack() as stack:
        # Ray reports a lost worker on stdout, where it would land amid predictions or JSON.
        stack.enter_context(mock.patch.object(worker, "print_worker_logs", on_stderr))
        if callable(signal.getsignal(signal.SIGTERM)):
            # Ray's handlers print a native stack trace, and are gone before its processes are.
            stack.enter_context(mock.patch.object(utils, "set_sigterm_handler", lambda _: None))
            stack.enter_context(
                mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)
            )
        yield
