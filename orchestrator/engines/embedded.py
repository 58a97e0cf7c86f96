"""A private Ray on this machine that listens on loopback, calls nobody, and leaves nothing."""

import logging
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import psutil

from labelfleet.orchestrator.engines.driver import own_stdout_and_sigterm

# Ray adds up to 64 bytes to this folder's path, and a socket's path holds at most 103.
LONGEST_TEMP_ROOT = 24
_TOKEN = secrets.token_hex(32)  # Ray reads it once in a process


def private_environment() -> dict[str, str]:
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, makes the node's IP loopback
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,  # or Ray would write one into the home folder
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` would upload the current folder
        "RAY_task_oom_retries": "2",  # the default is to retry for ever
        "RAY_worker_niceness": "0",  # at the default, any other busy program starves the tasks
    }


@contextmanager
def private_settings() -> Iterator[str]:
    """Nodes that start in here keep to this machine. Yields a temporary folder for them."""
    root = tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="lf", dir=root if len(root) <= LONGEST_TEMP_ROOT else "/tmp")
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.enter_context(mock.patch.dict(os.environ, private_environment()))
        imported_before = "ray" in sys.modules
        from ray._private import node, ray_constants

        if imported_before:  # these are read from the environment at import
            for name in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"):
                stack.enter_context(mock.patch.object(ray_constants, name, False))
        # The dashboard process asks cloud metadata addresses where it runs, whatever the settings.
        with mock.patch.object(node.Node, "start_api_server", lambda *args, **kwargs: None):
            yield folder


def _processes_of(folder: str) -> list[psutil.Process]:
    """The children that were given this temporary folder, and their descendants."""
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if any(folder in argument for argument in child.cmdline()):
                found += [child, *child.children(recursive=True)]
    return found


@contextmanager
def _killing_leftovers(folder: str) -> Iterator[None]:
    """Interrupted as it starts or stops, Ray leaves agents that would run on for a minute."""
    before = _processes_of(folder)  # once their parent has ended, they cannot be found
    try:
        yield
    finally:
        for process in before + _processes_of(folder):
            with suppress(psutil.Error):
                process.kill()


@contextmanager
def embedded_ray(**options: Any) -> Iterator[None]:
    """Start Ray with `options` for `ray.init`, and stop it."""
    with private_settings() as folder, own_stdout_and_sigterm():
        import ray

        try:
            ray.init(
                address="local",
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
                _temp_dir=folder,
                **options,
            )
            yield
        finally:
            with _killing_leftovers(folder):
                ray.shutdown()
