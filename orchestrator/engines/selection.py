"""Choosing between Ray and this process, and starting Ray only when work needs it."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.engines.local import LocalEngine
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.workers.errors import UserError

# Work of fewer core-seconds than this does not repay starting Ray.
RAY_REPAID_SECONDS = 30.0


class Engines(ExitStack):
    """The engines of one workflow. A Ray that it starts or attaches to lasts until it exits."""

    def __init__(self, resources: Resources) -> None:
        super().__init__()
        self.resources = resources
        self._address = resources.address or os.environ.get("RAY_ADDRESS")
        self._connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        self._ray: Engine | None = None

    def engine(self, seconds: float = 0.0) -> Engine:
        """The one that was asked for, or else one that suits `seconds` of one core's work."""
        on_ray = self._address or self._connected or seconds >= RAY_REPAID_SECONDS
        if (self.resources.engine or ("ray" if on_ray else "local")) == "local":
            return LocalEngine(self.resources.gpus_per_task)
        self._ray = self._ray or self._start_ray()
        return self._ray

    def _start_ray(self) -> Engine:
        if embedded := not self._connected and self._address in (None, "", "local"):
            from labelfleet.orchestrator.engines.embedded import embedded_ray

            self.enter_context(embedded_ray())
        elif not self._connected:
            self.enter_context(_attached(str(self._address)))
        from labelfleet.orchestrator.engines.on_ray import RayEngine

        return RayEngine(self.resources.gpus_per_task, embedded)


@contextmanager
def _attached(address: str) -> Iterator[None]:
    if address.startswith(("http://", "https://")):
        raise UserError(f"{address} is a dashboard's address; give the head's HOST:PORT.")
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")  # or it uploads this whole folder
    os.environ.setdefault("RAY_task_oom_retries", "2")  # the default is to retry for ever
    import ray

    from labelfleet.orchestrator.engines.driver import own_stdout_and_sigterm

    # A job brings its own code. Any other driver sends it, so that all nodes run one version.
    in_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    code = None if in_job else {"py_modules": [sys.modules["labelfleet"]]}
    with own_stdout_and_sigterm():
        try:
            ray.init(address=address, runtime_env=code, logging_level=logging.WARNING)
        except (ConnectionError, ValueError) as error:
            raise UserError(f"Cannot reach a Ray cluster at {address}: {error}") from error
        try:
            yield
        finally:
            ray.shutdown()
