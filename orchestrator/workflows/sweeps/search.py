"""Which point each trial tries: from a grid, at random, or as Optuna suggests."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from labelfleet.orchestrator.runs.leaderboard import Trial
from labelfleet.orchestrator.workflows.sweeps.options import MOST_TRIALS, SearchOptions
from labelfleet.orchestrator.workflows.sweeps.recipes import BaseRecipe
from labelfleet.orchestrator.workflows.sweeps.space import Point, Range, Space

USUAL_TRIALS = 20
MOST_REPEATS = 100  # after so many draws in a row that were all tried, the space is used up


class Search:
    """Trial n's point follows from the seed and n, and with Optuna from the results so far."""

    def __init__(
        self, base: BaseRecipe, space: Space, options: SearchOptions, with_default: bool = False
    ) -> None:
        self.base, self.space, self.seed = base, space, base.common.seed
        self.kind = options.search or ("random" if space.ranges else "grid")
        self.points: list[Point] = [{}] * with_default
        self.probes = base.probe(space) + list(map(base.recipe, self.points))
        open_ended = self.kind == "grid" or options.time_budget
        wanted = options.trials or (MOST_TRIALS if open_ended else USUAL_TRIALS)
        # `recipes` are all whose features may be needed.
        self.count, self.recipes = len(self.points) + wanted, self.probes
        if self.kind != "optuna":
            points = space.grid(self.seed) if self.kind == "grid" else space.draws(self.seed)
            self.points += itertools.islice(self._untried(points, set()), wanted)
            self.count, self.recipes = len(self.points), list(map(base.recipe, self.points))

    def _untried(self, points: Iterable[Point], tried: set[str]) -> Iterator[Point]:
        repeats = 0
        for point in points:
            if (name := repr(self.base.changes(point))) not in tried:
                tried.add(name)
                repeats = 0
                yield point
            elif self.kind != "grid" and (repeats := repeats + 1) >= MOST_REPEATS:
                return

    def point(self, number: int, earlier: Collection[Trial]) -> Point | None:
        """None once every recipe of the space has been tried."""
        if number < len(self.points):
            return self.points[number]
        points = itertools.chain(self._from_optuna(number, earlier), self.space.draws(number))
        return next(self._untried(points, {repr(trial.changes) for trial in earlier}), None)

    def _from_optuna(self, number: int, earlier: Collection[Trial]) -> Iterator[Point]:
        """The searcher is built anew each time, so that a resumed sweep needs only its trials."""
        from labelfleet.orchestrator.engines.tune import optuna_search

        axes, seed = self.space.axes, (self.seed * MOST_TRIALS + number) % 2**32
        searcher = optuna_search({key: _distribution(axis) for key, axis in axes.items()}, seed)
        lists = {key: axis for key, axis in axes.items() if isinstance(axis, list)}
        for trial in earlier:
            if trial.point and trial.score is not None:
                places = {key: axis.index(trial.point[key]) for key, axis in lists.items()}
                searcher.add_evaluated_point(trial.point | places, trial.score)
        for attempt in "abc":
            point = searcher.suggest(attempt)
            yield {key: lists[key][point[key]] if key in lists else point[key] for key in axes}


def _distribution(axis: list[Any] | Range) -> Any:
    from optuna import distributions

    if isinstance(axis, list):  # by position, as a value may be a list
        return distributions.CategoricalDistribution(range(len(axis)))
    if axis.is_whole:
        return distributions.IntDistribution(int(axis.low), int(axis.high), axis.log)
    return distributions.FloatDistribution(axis.low, axis.high, axis.log)
