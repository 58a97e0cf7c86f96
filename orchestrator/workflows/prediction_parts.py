"""Decisions that are stored as they arrive, so that a long `predict` can resume."""

import logging
import re
from collections.abc import Callable, Iterator
from typing import Any

from scipy import sparse

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.data.dataset import Dataset
from labelfleet.orchestrator.features.tables.encoding import tables_name
from labelfleet.orchestrator.runs.run import StoredRun
from labelfleet.orchestrator.storage import archives
from labelfleet.orchestrator.storage.fingerprint import fingerprint

log = logging.getLogger(__name__)

FEWEST_ROWS = 20_000  # fewer are soon scored again, and images' features are in the cache
_OWN_NAME = re.compile(r"[0-9a-f]{32}-\d+\.npz")


class SavedParts:
    """The folder `OUT.unfinished`. A file is named by the model, the input and its first row."""

    def __init__(self, out: storage.Location | None) -> None:
        self.folder = out and f"{storage.absolute(out)}.unfinished"

    def resume(
        self,
        run: StoredRun,
        data: Dataset,
        settings: Any,
        decide: Callable[[int], Iterator[sparse.csr_array]],
    ) -> Iterator[sparse.csr_array]:
        """The stored parts, and then those that `decide` gives from the next row on."""
        if not self.folder or len(data) < FEWEST_ROWS:
            yield from decide(0)
            return
        models = [(member.files, member.weight) for member in run.fitted.members]
        table = run.encoder and tables_name(run.encoder, [data.table])
        name, done = fingerprint(models, settings, table, "".join(data.digests or ())), 0
        prefix = storage.join(self.folder, name)
        while done < len(data):
            try:
                part = archives.load(f"{prefix}-{done}.npz")
            except archives.DAMAGE:
                break
            yield part
            done += part.shape[0]
        if done:
            log.info("Resuming: %d of %d rows are done.", done, len(data))
        for part in decide(done) if done < len(data) else ():
            archives.save(f"{prefix}-{done}.npz", part)
            yield part
            done += part.shape[0]

    def delete(self) -> None:
        if self.folder and storage.is_folder(self.folder):
            for name in filter(_OWN_NAME.fullmatch, storage.list_files(self.folder)):
                storage.delete(storage.join(self.folder, name))
            storage.delete_if_empty(self.folder)
