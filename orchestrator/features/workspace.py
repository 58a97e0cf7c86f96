"""Where a workflow computes, and where it keeps features."""

from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.engines.selection import Engines
from labelfleet.orchestrator.features.cache import Cache


class Workspace(Engines):
    """Every workflow runs inside one."""

    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        self.cache = self.enter_context(Cache(resources.cache))
