"""Where a workflow computes, and where it keeps features."""

import os

import platformdirs

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.engines.selection import Engines


def cache_folder(chosen: storage.Location | None = None) -> str:
    default = os.environ.get("LABELFLEET_CACHE") or platformdirs.user_cache_dir("labelfleet")
    storage.check_lasting(chosen or default)
    return storage.absolute(chosen or default)


class Workspace(Engines):
    """Every workflow runs inside one."""

    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        self.cache = cache_folder(resources.cache)
