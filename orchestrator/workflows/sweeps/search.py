"""Which recipe each trial tries: from a grid, at random, or as Optuna advises."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from labelfleet.orchestrator.workflows.sweeps.options import MOST_TRIALS, SearchOptions
from labelfleet.orchestrator.workflows.sweeps.recipes import Candidate, Family
from labelfleet.orchestrator.workflows.sweeps.space import Point, Range, Space
from labelfleet.orchestrator.workflows.sweeps.trials import Trial
from labelfleet.workers.errors import UserError

USUAL_TRIALS = 20
MOST_REPEATS = 100  # after so many draws in a row that were all tried, the space is used up


class Search:
    """Trial n's candidate follows from the seed and n, and with Optuna from the results so far."""

    def __init__(
        self, family: Family, space: Space, options: SearchOptions, with_reference: bool = False
    ) -> None:
        self.family, self.space, self.seed = family, space, family.common.seed
        self.kind = options.search or ("random" if space.ranges else "grid")
        self.probes = family.probe(space)
        self.listed = [family.reference()] if with_reference else []
        self.probes += [candidate.recipe for candidate in self.listed]
        open_ended = self.kind == "grid" or options.time_budget
        wanted = options.trials or (MOST_TRIALS if open_ended else USUAL_TRIALS)
        self.count = len(self.listed) + wanted
        if self.kind != "optuna":
            points = self._grid() if self.kind == "grid" else space.draws(self.seed)
            self.listed += itertools.islice(self._new(points, set()), wanted)
            self.count = len(self.listed)
        # All whose features may be needed.
        self.recipes = self.probes if self.kind == "optuna" else [c.recipe for c in self.listed]

    def _grid(self) -> Iterator[Point]:
        if self.space.ranges:
            raise UserError(f"A grid needs a list for {self.space.ranges[0]}; use --search random.")
        if self.space.grid_size > MOST_TRIALS:
            raise UserError(
                f"The grid has {self.space.grid_size:,} points, past the limit of "
                f"{MOST_TRIALS:,}; use --search random."
            )
        return self.space.grid(self.seed)

    def _new(self, points: Iterable[Point], seen: set[str]) -> Iterator[Candidate]:
        repeats = 0
        for candidate in map(self.family.candidate, points):
            if (name := repr(candidate.changes)) not in seen:
                seen.add(name)
                repeats = 0
                yield candidate
            elif self.kind != "grid" and (repeats := repeats + 1) >= MOST_REPEATS:
                return

    def candidate(self, number: int, earlier: Collection[Trial]) -> Candidate | None:
        """None once every recipe of the space has been tried."""
        if number < len(self.listed):
            return self.listed[number]
        seen = {repr(trial.changes) for trial in earlier}
        advised = itertools.islice(self._advice(number, earlier), 3)
        return next(self._new(itertools.chain(advised, self.space.draws(number)), seen), None)

    def _advice(self, number: int, earlier: Collection[Trial]) -> Iterator[Point]:
        """From a study that is built anew, so that a resumed sweep needs only its trials."""
        import optuna
        from optuna import distributions

        def distribution(axis: Any) -> Any:
            if not isinstance(axis, Range):  # by position, as a value may be a list
                return distributions.CategoricalDistribution(range(len(axis)))
            if axis.is_whole:
                return distributions.IntDistribution(int(axis.low), int(axis.high), axis.log)
            return distributions.FloatDistribution(axis.low, axis.high, axis.log)

        axes = self.space.axes
        shapes = {key: distribution(axis) for key, axis in axes.items()}
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        seed = (self.seed * MOST_TRIALS + number) % 2**32
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=5)
        study = optuna.create_study(sampler=sampler, direction="maximize")
        for trial in earlier:
            if trial.point and trial.score is not None:
                params = {
                    key: trial.point[key] if isinstance(a, Range) else a.index(trial.point[key])
                    for key, a in axes.items()
                }
                study.add_trial(
                    optuna.create_trial(params=params, distributions=shapes, value=trial.score)
                )
        while True:
            params = study.ask(shapes).params
            yield {k: params[k] if isinstance(a, Range) else a[params[k]] for k, a in axes.items()}
