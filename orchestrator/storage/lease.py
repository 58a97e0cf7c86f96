"""One writer at a time in a folder of an object store, which has no locks.

A writer puts a file there and renews it. It looks for others only after that, so of two that
start together at least one sees the other. A file that is not renewed belongs to a dead process.
"""

import logging
import re
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from labelfleet.orchestrator.storage import files
from labelfleet.workers.errors import UserError

log = logging.getLogger(__name__)

SECONDS_BETWEEN_RENEWALS = 5.0
SECONDS_TO_EXPIRE = 30.0
_NAME = re.compile(r"\.lease-[0-9a-f]{16}")


@contextmanager
def leased(folder: str) -> Iterator[None]:
    lease = _Lease(folder)
    try:
        lease.write()
    except OSError as error:
        raise UserError(f"Cannot write to {folder}; check the bucket and keys. {error}") from error
    stop = threading.Event()
    renewer = threading.Thread(target=lease.renew_until, args=(stop,), daemon=True)
    renewer.start()
    try:
        lease.outlast_others()
        with files.guarded(folder, lease.confirm):
            yield
    finally:
        stop.set()
        renewer.join()
        with suppress(OSError):  # then it expires
            files.delete(lease.location)


class _Lease:
    def __init__(self, folder: str) -> None:
        self.folder, self.name = folder, f".lease-{secrets.token_hex(8)}"
        self.location = files.join(folder, self.name)
        self.renewed = 0.0  # by the wall clock, which also runs while a laptop sleeps

    def write(self) -> None:
        start = time.time()
        system, path = files.locate(self.location)
        system.open_output_stream(path).close()
        self.renewed = start

    def renew(self) -> None:
        if not files.is_file(self.location):
            raise UserError(f"Another run took over {self.folder} while this one was stalled.")
        self.write()

    def renew_until(self, stop: threading.Event) -> None:
        while not stop.wait(SECONDS_BETWEEN_RENEWALS):
            with suppress(OSError, UserError):  # `confirm` reports what lasts
                self.renew()

    def confirm(self) -> None:
        if time.time() - self.renewed > SECONDS_TO_EXPIRE / 2:
            self.renew()

    def outlast_others(self) -> None:
        """Clocks may differ, so this watches whether the others' times change."""
        first = others = self._others()
        deadline = time.monotonic() + SECONDS_TO_EXPIRE
        if others:
            log.info("Waiting up to %g s to see if another run still writes.", SECONDS_TO_EXPIRE)
        while others and time.monotonic() < deadline:
            time.sleep(SECONDS_BETWEEN_RENEWALS / 5)
            others = {name: at for name, at in self._others().items() if name in first}
            if any(at != first[name] for name, at in others.items()):
                raise UserError(f"Another run is writing to {self.folder}; choose another --out.")
        for name in others:
            files.delete(files.join(self.folder, name))

    def _others(self) -> dict[str, int]:
        listed = files.list_files(self.folder).items()
        return {n: file.mtime_ns for n, file in listed if _NAME.fullmatch(n) and n != self.name}
