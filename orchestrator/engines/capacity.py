"""What a cluster's nodes offer, and what each task should ask of them."""

import os
import re
from dataclasses import dataclass, replace

from labelfleet.orchestrator.engines.base import threads_for
from labelfleet.workers.errors import UserError

# Ray lists only live nodes, so a cluster that scales from zero describes its workers here.
WORKER_VARIABLE = "LABELFLEET_WORKER"
_IF_IT_SCALES = f"If the cluster adds such nodes on demand, set {WORKER_VARIABLE}=CPU=8,GPU=1."


@dataclass(frozen=True)
class Amount:
    """What a node has, or what a task reserves."""

    cpus: float
    gpus: float = 0

    def __str__(self) -> str:
        return f"{self.cpus:g} CPU" + (f" and {self.gpus:g} GPU" if self.gpus else "")

    def holds(self, need: "Amount") -> int:
        """How many tasks of `need` fit at once."""
        by_gpu = self.gpus / need.gpus if need.gpus else self.cpus
        return int(min(self.cpus / need.cpus, by_gpu) + 1e-6)


def promised_worker() -> Amount | None:
    if not (text := os.environ.get(WORKER_VARIABLE)):
        return None
    if not (match := re.fullmatch(r"CPU=([1-9]\d*)(?:,GPU=(\d+))?", text.replace(" ", ""))):
        raise UserError(f"{WORKER_VARIABLE} must look like CPU=8,GPU=1 or CPU=8, not {text}.")
    return Amount(int(match[1]), int(match[2] or 0))


@dataclass(frozen=True)
class Capacity:
    live: tuple[Amount, ...]
    promised: Amount | None = None

    @property
    def nodes(self) -> tuple[Amount, ...]:
        """The live nodes, and one of the promised kind unless it is up already."""
        coming = (self.promised,) if self.promised and self.promised not in self.live else ()
        return self.live + coming

    @property
    def most_gpus(self) -> float:
        return max((node.gpus for node in self.nodes), default=0)

    def slots(self, need: Amount) -> int:
        return sum(node.holds(need) for node in self.nodes)

    def is_up(self, need: Amount) -> bool:
        return any(node.holds(need) for node in self.live)

    def check(self, gpus: float) -> None:
        """Ray would let a task that fits nowhere wait for ever."""
        if gpus and not self.most_gpus:
            raise UserError(
                "--gpus-per-task asks for a GPU, and no node of the cluster has one. "
                + _IF_IT_SCALES
            )
        if not self.slots(need := Amount(1, gpus)):
            raise UserError(f"No node of the cluster has the {need} of one task. {_IF_IT_SCALES}")

    def need(self, tasks: int, gpus: float) -> Amount:
        """What each of `tasks` reserves: a core, and its part of the cores that would be idle."""
        least = Amount(1, gpus)
        cores = [int(node.cpus) for node in self.nodes if node.holds(least)]
        threads = threads_for(min(tasks, self.slots(least)), sum(cores))
        return replace(least, cpus=min(threads, max(cores, default=1)))

    def doubled(self, need: Amount) -> Amount | None:
        """Twice `need`, so that fewer tasks share a node's memory; None if one has it all."""
        cpus = max((int(node.cpus) for node in self.nodes if node.holds(need)), default=0)
        more = Amount(min(2 * need.cpus, cpus), min(2 * need.gpus, 1))
        return more if cpus and more != need else None
