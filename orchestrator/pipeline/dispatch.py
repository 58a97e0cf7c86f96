"""Running a plan: the shared task, then one task for each unit that is not stored already."""

import logging
import time
from typing import Any, Protocol

import numpy as np

from labelfleet.orchestrator import storage
from labelfleet.orchestrator.engines import progress
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.methods.merging import merge_scores
from labelfleet.orchestrator.methods.plan import Plan
from labelfleet.orchestrator.pipeline.fitted import Member
from labelfleet.orchestrator.storage.fingerprint import fingerprint
from labelfleet.workers.targets import Schema
from labelfleet.workers.units import Learner, Model, Shared, UnitResult, fit_units, prepare_units

log = logging.getLogger(__name__)

# A preparation can be gigabytes, so a quick one is not worth storing.
STORED_AFTER_SECONDS = 10.0


class Store(Protocol):
    """Where results go as they arrive, so that an interrupted run can resume."""

    def load_unit(self, name: str) -> UnitResult | None: ...
    def save_unit(self, name: str, result: UnitResult) -> None: ...
    def save_model(self, name: str, model: Model) -> None: ...
    def load_preparation(self, name: str) -> Shared | None: ...
    def save_preparation(self, name: str, model_name: str, scratch: dict[str, Any]) -> None: ...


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
    learner, names = plan.learner, []
    shared, common = _prepare(learner, data, engine, seed, store, data_name)
    results: dict[int, UnitResult] = {}
    if store:
        names = [common, *(fingerprint(common, unit) for unit in plan.units)]
        stored = storage.in_parallel(store.load_unit, names[1:], threads=4)
        results = {index: found for index, found in enumerate(stored) if found}
        if results:
            log.info("Resuming: %d of %d units are done.", len(results), len(plan.units))
    left = [index for index in range(len(plan.units)) if index not in results]
    size = plan.pack
    packs = [left[start : start + size] for start in range(0, len(left), size)]
    shared_model, handle = shared.model, engine.share(shared)
    del shared  # a factorization is large, and the engine has it now
    calls = ((learner, [plan.units[index] for index in pack], data, handle) for pack in packs)
    with progress.track("Training", len(left)) as advance:
        for number, pack in engine.map(fit_units, calls, len(packs), learner.uses_gpu):
            for index, result in zip(packs[number], pack, strict=True):
                results[index] = result
                if store:
                    store.save_unit(names[index + 1], result)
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


def _prepare(
    learner: Learner, data: Any, engine: Engine, seed: int, store: Store | None, data_name: str
) -> tuple[Shared, str]:
    """What the units share and, if there is a store, the name that its model has there."""
    name = fingerprint(data_name, learner, seed) if store else ""
    if store and learner.prepares and (found := store.load_preparation(name)):
        log.info("Resuming: the shared preparation is done.")
        return found, fingerprint(data_name, learner, found.model)
    shared, start = Shared(), time.monotonic()
    if learner.prepares:
        with progress.track("Shared preparation", 1) as advance:
            [(_, shared)] = engine.map(prepare_units, [(learner, data, seed)], 1, learner.uses_gpu)
            advance(1)
    if not store:
        return shared, ""
    slow = time.monotonic() - start >= STORED_AFTER_SECONDS
    common = fingerprint(data_name, learner, shared.model)
    store.save_model(common, shared.model)
    if learner.prepares and (slow or not shared.scratch):
        store.save_preparation(name, common, shared.scratch)
    return shared, common
