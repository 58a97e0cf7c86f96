"""The tasks that prepare the kernel head, and the order in which they run.

A sample of the rows gives the basis. Each machine then sums over its own share of the rows, the
sums are added in pairs, and the factorizations run side by side. The driver sees only handles.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from labelfleet.workers.heads.kernel import calibration, sums
from labelfleet.workers.heads.kernel.basis import Settings, fit_basis, sample_rows, take_rows
from labelfleet.workers.heads.kernel.selection import choose_settings
from labelfleet.workers.heads.kernel.space import Arrays, fit_space, with_rows
from labelfleet.workers.heads.kernel.systems import ExactSystem, LandmarkSystem
from labelfleet.workers.units import Model, Runner, Shared, TrainingData

CALIBRATED_OUTPUTS = 512
MOST_TASK_ROWS = 2**16
FEWEST_MACHINE_ROWS = 2 * sums.BLOCK_ROWS  # fewer would not repay sending the sums


@dataclass(frozen=True)
class InProcess:
    """A `Runner` inside one task. Its handles are the values themselves."""

    device: str

    def machines(self, gpu: bool) -> int:
        return 1

    def keep(
        self, function: Callable[..., Any], calls: Iterable[tuple[Any, ...]], count: int, gpu: bool
    ) -> Iterator[Any]:
        return (function(*call, device=self.device) for call in calls)


def prepare_exact(settings: Settings, data: TrainingData, seed: int, device: str) -> Shared:
    space = fit_space(data.features, np.flatnonzero(data.split.trainable), seed, device)
    fixed = (settings.gamma, settings.ridge)
    gamma, ridge = choose_settings(data, space, fixed, settings.landmarks, seed, device)
    space = with_rows(space, data.features.take(ExactSystem.order(data.split)), device)
    system = ExactSystem.build(data, space, gamma, ridge, device)
    return _calibrated(system, space, {"gamma": gamma, "ridge": ridge}, data, seed, device)


def prepare_landmarks(
    settings: Settings, runner: Runner, data: TrainingData, handle: Any, seed: int
) -> Any:
    """A handle of the `Shared`. Tasks get `handle` for `data`."""

    def run(function: Callable[..., Any], calls: list[Any], gpu: bool = True) -> list[Any]:
        return list(runner.keep(function, calls, len(calls), gpu))

    pieces = run(take_rows, _sample_calls(data, sample_rows(settings, data, seed)), gpu=False)
    [basis] = run(fit_basis, [(settings, handle, seed, *pieces)])
    del pieces
    rows = len(data.features)
    machines = int(np.clip(rows // FEWEST_MACHINE_ROWS, 1, runner.machines(True)))
    rounds = -(-rows // (machines * MOST_TASK_ROWS))
    edges = np.linspace(0, rows, machines * rounds + 1).astype(int).tolist()
    spans = [slice(*pair) for pair in pairwise(edges)]
    # Sums can be a gigabyte, so each machine adds to its own and sends them only once.
    parts: list[Any] = [None] * machines
    for turn in range(rounds):
        work = zip(spans[turn::rounds], parts, strict=True)
        parts = run(sums.sum_rows, [(handle, basis, span, earlier) for span, earlier in work])
    while len(parts) > 2:
        pairs = list(zip(parts[::2], parts[1::2], strict=False))
        parts = run(sums.add_sums, pairs, gpu=False) + parts[2 * len(pairs) :]
    folds = [*range(sums.count_folds(data)), None]
    factors = run(sums.factorize_sums, [(handle, basis, fold, *parts) for fold in folds])
    [shared] = run(join_preparation, [(handle, basis, seed, len(parts), *parts, *factors)])
    return shared


def _sample_calls(data: TrainingData, rows: np.ndarray) -> list[tuple[Any, ...]]:
    """One call of `take_rows` for each shard that holds some of the sorted `rows`."""
    features, calls = data.features, []
    ends = np.searchsorted(rows, features.starts)
    for index in np.flatnonzero(np.diff(ends)).tolist():
        shard, size = features.shards[index], features.sizes[index]
        own = (rows[ends[index] : ends[index + 1]] - features.starts[index]).astype(np.int32)
        calls.append((replace(features, shards=[shard], sizes=(size,)), own, shard))
    return calls


def join_preparation(
    data: TrainingData, basis: sums.Basis, seed: int, parts: int, *results: Any, device: str
) -> Shared:
    """`results` are so many `parts` of the sums, and then the factors."""
    system = sums.build_system(data, basis, results[:parts], list(results[parts:]), device)
    info = {"gamma": basis.gamma, "ridge": basis.ridge}
    return _calibrated(system, basis.space, info, data, seed, device)


def frequency_terms(data: TrainingData, columns: np.ndarray) -> np.ndarray:
    targets = data.targets.select(columns).take(np.flatnonzero(data.split.trainable))
    blanks = np.bincount(targets.unknown.indices, minlength=len(columns))
    known_rows = (len(targets) - blanks)[targets.schema.owners]
    return calibration.frequency_terms(targets.counts(), known_rows, len(targets))


def _calibrated(
    system: ExactSystem | LandmarkSystem,
    space: Arrays,
    info: dict[str, Any],
    data: TrainingData,
    seed: int,
    device: str,
) -> Shared:
    """The curve comes from a sample of all labels, so that the partition changes no score."""
    schema, split = data.targets.schema, data.split
    counts = np.add.reduceat(data.targets.counts(), schema.offsets[:-1])
    draws = np.random.default_rng(seed).exponential(size=len(counts))
    order = np.argsort(draws / np.sqrt(counts + 1))  # or a long tail would crowd out common labels
    taken = np.searchsorted(np.cumsum(schema.widths[order]), CALIBRATED_OUTPUTS) + 1
    columns = np.sort(order[:taken])
    values = system.solve(data, columns, device).held_out.cpu().numpy()[split.tuning[split.scored]]
    targets = data.targets.select(columns).take(np.flatnonzero(split.tuning))
    known = ~targets.unknown.toarray()[:, targets.schema.owners]
    terms = frequency_terms(data, columns)
    curve = calibration.fit_curve(values, targets.positives.toarray(), known, terms, seed)
    info = info | {"exact": isinstance(system, ExactSystem)}
    return Shared(Model(space | {"curve": curve}, info), {"system": system})
