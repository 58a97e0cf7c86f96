"""How many workers fine-tune together, and what each one reserves."""

from dataclasses import dataclass

from labelfleet.orchestrator.engines.capacity import Amount, Capacity
from labelfleet.workers.errors import UserError

THREADS_BESIDE_A_GPU = 4


@dataclass(frozen=True)
class Crew:
    workers: int
    each: Amount


def plan_crew(capacity: Capacity, workers: int | None, on_gpus: bool) -> Crew:
    """Refuses a crew that the cluster has no room for, which would wait for ever."""
    least = Amount(1, int(on_gpus))
    nodes, room = [node for node in capacity.nodes if node.holds(least)], capacity.slots(least)
    # On one node, threads share a step's work more cheaply than processes do.
    workers = workers or max(1, room if on_gpus else len(nodes))
    if workers > room:
        if not (capacity.promised and capacity.promised.holds(least)):
            raise UserError(f"--workers {workers}: each takes {least}, and {room} fit.")
        coming = -(-(workers - room) // capacity.promised.holds(least))
        capacity = Capacity(capacity.nodes + (capacity.promised,) * coming)
    most = THREADS_BESIDE_A_GPU if on_gpus else int(max(node.cpus for node in nodes))
    amounts = (Amount(cpus, least.gpus) for cpus in range(most, 0, -1))
    return Crew(workers, next(one for one in amounts if capacity.slots(one) >= workers))
