"""Running a plan: the shared preparation, then one task for each unit that is not stored yet."""

import logging
import time
from typing import Any, Protocol

import numpy as np

from labelfleet.orchestrator.engines import progress
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.methods.merging import merge_scores
from labelfleet.orchestrator.methods.plan import Plan
from labelfleet.orchestrator.pipeline import preparations
from labelfleet.orchestrator.pipeline.fitted import Member
from labelfleet.orchestrator.storage.fingerprint import fingerprint
from labelfleet.workers.targets import Schema
from labelfleet.workers.units import Learner, Model, Shared, UnitResult, fit_units

log = logging.getLogger(__name__)

# A preparation can be gigabytes, so a quick one is not worth storing.
STORED_AFTER_SECONDS = 10.0


class Store(Protocol):
    """Where results go as they arrive, so that an interrupted run can resume."""

    def load_units(self, names: list[str]) -> list[UnitResult | None]: ...
    def save_unit(self, name: str, result: UnitResult) -> None: ...
    def save_model(self, name: str, model: Model) -> None: ...
    def preparation_location(self, name: str) -> str: ...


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
    prepared = _prepare(learner, data, engine, seed, store, data_name)
    handle, shared_model = prepared.handle, prepared.model
    results: dict[int, UnitResult] = {}
    if store:
        common = fingerprint(data_name, learner, shared_model)
        store.save_model(common, shared_model)
        names = [common, *(fingerprint(common, unit) for unit in plan.units)]
        stored = store.load_units(names[1:])
        results = {index: found for index, found in enumerate(stored) if found}
        if results:
            log.info("Resuming: %d of %d units are done.", len(results), len(plan.units))
    left = [index for index in range(len(plan.units)) if index not in results]
    size = plan.pack
    packs = [left[start : start + size] for start in range(0, len(left), size)]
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
    folds = [result.folds for result in ordered]
    member = Member(
        changes, learner, plan.merge, shared_model, columns, models, seconds, names, folds=folds
    )
    return member, merge_scores(plan.merge, schema, columns, (one.held_out for one in ordered))


def _prepare(
    learner: Learner, data: Any, engine: Engine, seed: int, store: Store | None, data_name: str
) -> preparations.Prepared:
    """What the units share. Only its model comes to the driver."""
    if not learner.prepares:
        return preparations.Prepared(engine.share(Shared()), Model(), has_scratch=False)
    location = store.preparation_location(fingerprint(data_name, learner, seed)) if store else ""
    if location and (found := preparations.load(engine, location, learner)):
        log.info("Resuming: the shared preparation is done.")
        return found
    start = time.monotonic()
    with progress.track("Shared preparation", 1) as advance:
        handle = learner.prepare_in_tasks(engine, engine.fetch(data), data, seed)
        prepared = preparations.describe(engine, handle)
        advance(1)
    assert prepared is not None
    if location and (time.monotonic() - start >= STORED_AFTER_SECONDS or not prepared.has_scratch):
        preparations.save(engine, location, prepared)
    return prepared
