"""Where tasks run: on Ray, or in this process."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from orchestrator.engines.resources import Resources
from workers.errors import UserError

if TYPE_CHECKING:
    from orchestrator.engines.base import Engine

# Work of fewer core-seconds than this does not repay starting Ray.
RAY_REPAID_SECONDS = 30.0


@contextmanager
def open_engine(resources: Resources | None = None, seconds: float = 0.0) -> Iterator["Engine"]:
    """The engine that `resources` asks for, or else one that suits `seconds` of one core's work."""
    resources = resources or Resources()
    address = resources.address or os.environ.get("RAY_ADDRESS")
    connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    suitable = "ray" if address or connected or seconds >= RAY_REPAID_SECONDS else "local"
    if (resources.engine or suitable) == "local":
        from orchestrator.engines.local import LocalEngine

        yield LocalEngine(resources.gpus_per_task)
        return
    with ExitStack() as stack:
        if not connected and address in (None, "", "local"):
            from orchestrator.engines.embedded import embedded_ray

            stack.enter_context(embedded_ray())
        elif not connected:
            stack.enter_context(_attached(str(address)))
        from orchestrator.engines.on_ray import RayEngine

        yield RayEngine(resources.gpus_per_task)


@contextmanager
def _attached(address: str) -> Iterator[None]:
    if address.startswith(("http://", "https://")):
        raise UserError(f"{address} is a dashboard's address; give the head's HOST:PORT.")
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")  # or it uploads this whole folder
    import ray

    import orchestrator
    import workers
    from orchestrator.engines.driver import own_stdout_and_sigterm

    # A job brings its own code. Any other driver sends it, so that all nodes run one version.
    in_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    code = None if in_job else {"py_modules": [orchestrator, workers]}
    with own_stdout_and_sigterm():
        try:
            ray.init(address=address, runtime_env=code, logging_level=logging.WARNING)
        except (ConnectionError, ValueError) as error:
            raise UserError(f"Cannot reach a Ray cluster at {address}: {error}") from error
        try:
            yield
        finally:
            ray.shutdown()
