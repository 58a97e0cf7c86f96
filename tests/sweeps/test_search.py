import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from labelfleet.orchestrator.config.loading import load_recipe
from labelfleet.orchestrator.workflows.sweeps.recipes import BaseRecipe
from labelfleet.orchestrator.workflows.sweeps.search import Search, SearchOptions
from labelfleet.orchestrator.workflows.sweeps.space import Range, read_space
from labelfleet.orchestrator.workflows.sweeps.study import Study
from labelfleet.workers.errors import UserError

DENSE = {"head.kind": "dense"}


def search(space, fixed=DENSE, **options):
    return Search(BaseRecipe(load_recipe(), fixed), read_space(space), SearchOptions(**options))


def play(folder, space, score, **options):
    """A whole study, whose fits are replaced by `score(recipe)`."""
    study = Study(search(space, **options), None, str(folder), "0")
    for number, config in iter(study.suggest, None):
        study.report(number, {"done": True, "score": score(study.search.base.recipe(config))})
    return study.ranking()


def test_a_file_may_nest_keys_and_write_exponents(tmp_path):
    (tmp_path / "space.yaml").write_bytes(
        b"\xef\xbb\xbfhead:\r\n  kind: dense\r\n  learning_rate: {min: 1e-4, max: 1e-2, log: true}"
        b"\r\nbase.params.C: [1e-3, 1]\r\n"
    )
    assert read_space(tmp_path / "space.yaml").axes == {
        "head.kind": ["dense"],
        "head.learning_rate": Range(1e-4, 1e-2, log=True),
        "base.params.C": [0.001, 1],
    }


def test_a_grid_tries_each_distinct_recipe_once():
    space = {"head.kind": ["kernel", "dense"], "head.loss": ["bce", "hamming"], "seed": [1, 2]}
    tried = [(r.head.kind, r.head.loss, r.seed) for r in search(space, {}).recipes]
    dense = itertools.product(["dense"], ["bce", "hamming"], [1, 2])
    assert sorted(tried) == sorted([("kernel", "bce", 1), ("kernel", "bce", 2), *dense])


def test_a_fixed_key_may_get_its_effect_from_the_space():
    recipes = search({"method": ["chain", "ecc"]}, {"chains.count": 3}).recipes
    assert {r.method: r.chains.count for r in recipes} == {"chain": 10, "ecc": 3}


def test_a_larger_budget_keeps_the_first_trials():
    space = {"head.dropout": {"min": 0.0, "max": 0.5}, "head.hidden": [8, 16]}
    assert search(space, trials=9).recipes[:4] == search(space, trials=4).recipes


@pytest.mark.parametrize("kind", ["random", "optuna"])
def test_a_small_space_is_used_up_without_repeats(tmp_path, kind):
    ranking = play(tmp_path, {"head.hidden": [1, 2, 3]}, lambda r: r.head.hidden, search=kind)
    assert [trial.changes["head.hidden"] for trial in ranking] == [3, 2, 1]


def test_optuna_closes_in_on_the_best_value(tmp_path):
    space = {"head.dropout": {"min": 0.0, "max": 0.9}}
    options = {"search": "optuna", "trials": 30, "early_stopping": False}
    ranking = play(tmp_path, space, lambda r: 1 - abs(r.head.dropout - 0.7), **options)
    late = [abs(t.changes["head.dropout"] - 0.7) for t in ranking if t.number >= 15]
    assert np.median(late) < 0.12  # random draws give 0.25


@pytest.mark.parametrize(
    ("space", "fixed", "options", "message"),
    [
        ({"head.loss": ["bce", "hamming"]}, {}, {}, "head.loss has no effect.*head.kind=dense"),
        ({"seed": [1, 2]}, {"chains.count": 2}, {}, "chains.count has no effect.*method=ecc"),
        ({"head.los": ["bce"]}, DENSE, {}, "did you mean head.loss"),
        ({"head.loss": ["bce", "bse"]}, DENSE, {"trials": 1}, "head.loss cannot be 'bse'"),
        ({"head.dropout": {"min": 0.1, "max": 2}}, DENSE, {}, "head.dropout cannot be 2"),
        ({"head.hidden": {"min": 8.0, "max": 64.0}}, DENSE, {}, "head.hidden cannot be"),
        ({"head.dropout": {"min": 0.1}}, DENSE, {}, "write a range as"),
        ({"head.dropout": {"min": 0, "max": 0.5, "log": True}}, DENSE, {}, "above 0"),
        ({"head.dropout": {"min": 0, "max": 0.5}}, DENSE, {"search": "grid"}, "needs a list"),
        ({"features.size": {"min": 64, "max": 99}}, {}, {}, "takes no range"),
        ({"head.loss": []}, DENSE, {}, "no values"),
        ({}, DENSE, {}, "must hold keys"),
        ({"head.kind": ["conv"]}, DENSE, {}, "also set"),
        ({"optimize": ["map", "recall"]}, {}, {}, "cannot be swept"),
        ({"seed": [1, 2]}, {"labels.subset": "random"}, {}, "cannot be swept"),
        ({"seed": range(40), "head.hidden": range(1, 40)}, DENSE, {}, "limit of 1,000"),
        ({"seed": [1]}, {}, {"trials": 0}, "--trials"),
        ({"seed": [1]}, {}, {"time_budget": 0}, "--time-budget"),
        ({"seed": [1]}, {}, {"search": "bayes"}, "--search"),
    ],
)
def test_a_mistake_in_a_space_is_named(space, fixed, options, message):
    with pytest.raises(UserError, match=message):
        search(space, fixed, **options)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 10**6), st.integers(1, 10**6), st.sampled_from([1, 1e-7]), st.booleans())
def test_draws_stay_inside_their_range(low, width, unit, log):
    axis, random = Range(low * unit, (low + width) * unit, log), np.random.default_rng(low)
    for value in (axis.draw(random) for _ in range(20)):
        assert axis.low <= value <= axis.high
        assert isinstance(value, int) == (unit == 1)
