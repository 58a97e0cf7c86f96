"""The options of `serve`. Light to import."""

from dataclasses import dataclass, fields

from labelfleet.orchestrator.config.options import described
from labelfleet.workers.errors import UserError

TOKEN_VARIABLE = "LABELFLEET_TOKEN"


@dataclass(frozen=True)
class ServeOptions:
    host: str = described(f"Beyond this machine, {TOKEN_VARIABLE} is needed.", "HOST", "127.0.0.1")
    port: int = described("The port to listen on.", "PORT", 8000)
    replicas: int | None = described("Run so many copies under Ray Serve.", "N")
    address: str | None = described("The Ray cluster to run them on.", "HOST:PORT")
    gpus_per_replica: float | None = described("Default: a GPU, if there are any.", "N")

    def __post_init__(self) -> None:
        if not 0 <= self.port < 2**16:
            raise UserError(f"--port must lie from 0 to 65535, not {self.port}.")
        if self.replicas is not None and self.replicas < 1:
            raise UserError(f"--replicas must be at least 1, not {self.replicas}.")
        if not 0 <= (self.gpus_per_replica or 0) <= 1:
            raise UserError(
                f"--gpus-per-replica must lie from 0 to 1, not {self.gpus_per_replica}."
            )


@dataclass(frozen=True)
class Limits:
    max_megabytes: float = described("Of a request.", "N", 32.0)
    max_megapixels: float = described("Of an image.", "N", 64.0)
    max_images: int = described("In a request.", "N", 64)
    max_rows: int = described("In a request.", "N", 10_000)
    max_queue: int = described("Requests that a process holds at once.", "N", 64)

    def __post_init__(self) -> None:
        for field in fields(self):
            if not 0 < getattr(self, field.name) < 1e12:
                raise UserError(f"--{field.name.replace('_', '-')} must be a number above 0.")
