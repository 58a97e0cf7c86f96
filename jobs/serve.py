"""`labelfleet serve`."""

from labelfleet.jobs.flags import RunArgument
from labelfleet.orchestrator.workflows.options import PredictOptions
from labelfleet.orchestrator.workflows.serving.options import Limits, ServeOptions


def serve(
    run: RunArgument, *, where: ServeOptions, options: PredictOptions, limits: Limits
) -> None:
    """Answer requests for predictions over HTTP."""
    from labelfleet.orchestrator.workflows.serving import server

    server.serve(run, where, options, limits)
