"""Running a plan: the shared task, then one task for each unit that is not stored already."""

import logging
from typing import Any, Protocol

import numpy as np

from orchestrator import progress
from orchestrator.engines.base import Engine
from orchestrator.fingerprint import fingerprint
from orchestrator.fitted import Member
from orchestrator.methods.merging import merge_scores
from orchestrator.methods.plan import Plan
from workers.targets import Schema
from workers.units import Model, Shared, UnitResult, fit_unit, prepare_units

log = logging.getLogger(__name__)


class Store(Protocol):
    """Where results go as they arrive, so that an interrupted run can resume."""

    def load_unit(self, name: str) -> UnitResult | None: ...
    def save_unit(self, name: str, result: UnitResult) -> None: ...
    def save_model(self, name: str, model: Model) -> None: ...


def run_plan(
    plan: Plan,
    changes: dict[str, Any],
    data: Any,
    schema: Schema,
    engine: Engine,
    seed: int,
    store: Store | None = None,
    data_name: str = "",
) -> tuple[Member, np.ndarray]:
    """The fitted member and its merged held-out scores. `data` is the engine's handle."""
    learner, shared = plan.learner, Shared()
    if learner.prepares:
        with progress.track("Shared preparation", 1) as advance:
            [(_, shared)] = engine.map(prepare_units, [(learner, data, seed)], 1, learner.uses_gpu)
            advance(1)
    names: list[str] = []
    results: dict[int, UnitResult] = {}
    if store:
        common = fingerprint(data_name, learner, shared.model)
        names = [common, *(fingerprint(common, unit) for unit in plan.units)]
        store.save_model(common, shared.model)
        results = {i: found for i, name in enumerate(names[1:]) if (found := store.load_unit(name))}
        if results:
            log.info("Resuming: %d of %d units are done.", len(results), len(plan.units))
    left = [index for index in range(len(plan.units)) if index not in results]
    shared_model, handle = shared.model, engine.share(shared)
    del shared  # a factorization is large, and the engine has it now
    calls = ((learner, plan.units[index], data, handle) for index in left)
    with progress.track("Training", len(left)) as advance:
        for number, result in engine.map(fit_unit, calls, len(left), learner.uses_gpu):
            results[left[number]] = result
            if store:
                store.save_unit(names[left[number] + 1], result)
            advance(1)
    ordered = [results[index] for index in range(len(plan.units))]
    models = [result.model for result in ordered]
    for text in dict.fromkeys(
        text for m in (shared_model, *models) for text in m.info.get("warnings", ())
    ):
        log.warning("%s", text)
    columns = [unit.columns for unit in plan.units]
    seconds = [result.seconds for result in ordered]
    member = Member(changes, learner, plan.merge, shared_model, columns, models, seconds, names)
    return member, merge_scores(plan.merge, schema, columns, (one.held_out for one in ordered))
