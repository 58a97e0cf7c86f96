"""Where work runs. Light to import: the command line builds its flags from it."""

from dataclasses import dataclass

from labelfleet.orchestrator.config.options import described
from labelfleet.workers.errors import UserError


@dataclass(frozen=True)
class Resources:
    engine: str | None = described("Default: Ray when the work is large.", "ray|local")
    address: str | None = described("The Ray cluster to attach to.", "HOST:PORT")
    gpus_per_task: float | None = described("Default: a share, if there are GPUs.", "N")
    cache: str | None = described("The feature cache; default: LABELFLEET_CACHE.", "DIR")

    def __post_init__(self) -> None:
        if self.engine not in (None, "ray", "local"):
            raise UserError(f"--engine must be ray or local, not {self.engine}.")
        if self.engine == "local" and self.address:
            raise UserError("--address names a Ray cluster; leave out --engine local.")
        if self.gpus_per_task is not None and not 0 <= self.gpus_per_task <= 1:
            raise UserError(f"--gpus-per-task must lie from 0 to 1, not {self.gpus_per_task}.")
