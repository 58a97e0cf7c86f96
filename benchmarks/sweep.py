"""A sweep of 12 trials on Corel5k, beside what one would do without `labelfleet sweep`.

    LABELFLEET_DATA=DIR python -m benchmarks.sweep cold|warm [--size PIXELS] [--fit pad]

cold: from an empty cache, beside separate `train` commands; two are timed, and scaled to 12.
warm: from the user's cache, beside a plain Tune grid. Its trials get their features through
`tune.with_parameters`, fit once on the sweep's own split, and keep no model.

Every side is a whole process, from its imports to its exit, and may use all cores.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

SPACE = {"pooling.window": [8, 16, 32, 64], "head.loss": ["bce", "propensity", "asymmetric"]}
TRIALS = 12
TIMED_TRAINS = (
    {"pooling.window": 16, "head.loss": "bce"},
    {"pooling.window": 32, "head.loss": "asymmetric"},
)


@dataclass(frozen=True)
class Timing:
    seconds: float
    cpu_seconds: float  # of all its processes; steadier than the clock on a busy machine
    score: float = float("nan")


def timed(*arguments: Any) -> Timing:
    start, spent = time.monotonic(), {}
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen([sys.executable, "-m", *map(str, arguments)], stdout=output)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                for one in (process, *process.children(recursive=True)):
                    spent[one.pid] = sum(one.cpu_times()[:2])
            time.sleep(0.25)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        output.seek(0)
        trials = json.loads(output.read().splitlines()[-1]).get("trials", [{"score": float("nan")}])
    return Timing(time.monotonic() - start, sum(spent.values()), trials[0]["score"])


def as_flags(settings: dict[str, Any]) -> list[str]:
    return [f"--set={key}={value}" for key, value in settings.items()]


def time_sweep(data: Path, settings: dict[str, Any], folder: Path, *more: Any) -> Timing:
    (folder / "space.yaml").write_text(json.dumps(SPACE))
    command = ["sweep", data, "--out", folder / "sweep", "--space", folder / "space.yaml"]
    return timed("labelfleet", *command, *as_flags(settings), "--json", *more)


def time_trains(data: Path, settings: dict[str, Any], folder: Path) -> Timing:
    timings = []
    for number, point in enumerate(TIMED_TRAINS):
        places = ["--out", folder / f"run{number}", "--cache", folder / f"cache{number}"]
        timings.append(
            timed("labelfleet", "train", data, *places, *as_flags(settings | point), "--json")
        )
    scale = TRIALS / len(timings)
    return Timing(
        scale * sum(one.seconds for one in timings), scale * sum(one.cpu_seconds for one in timings)
    )


def plain_grid(data: Path, settings: dict[str, Any], only_features: bool) -> None:
    from labelfleet.orchestrator.config.loading import load_recipe, vary
    from labelfleet.orchestrator.data.options import DataOptions
    from labelfleet.orchestrator.engines.local import LocalEngine
    from labelfleet.orchestrator.engines.resources import Resources
    from labelfleet.orchestrator.features.workspace import Workspace
    from labelfleet.orchestrator.pipeline.assessment import assess
    from labelfleet.orchestrator.pipeline.fitting import fit_problem
    from labelfleet.orchestrator.pipeline.problem import read_problem
    from labelfleet.orchestrator.workflows.sweeps.sweeping import common_split
    from labelfleet.orchestrator.workflows.training import prepare

    recipe = load_recipe("default", settings)

    def trial(config: dict[str, Any], problem: Any, features: Any) -> dict[str, float]:
        engine = LocalEngine(0, cores=1)
        fitted = fit_problem(problem, features, vary(recipe, config), engine, split=split)
        held = fitted.held_out
        truth = problem.targets.take(held.rows[~held.reported])
        found = assess(fitted, lambda: [held.scores[~held.reported]], truth)
        return {"score": found.metrics["samples_f1"]}

    resources = Resources(engine=None if only_features else "ray")
    with Workspace(resources) as workspace, tempfile.TemporaryDirectory() as storage:
        problem = read_problem([data], recipe, DataOptions(), workspace)
        split = replace(common_split(problem, [recipe]), refit=False)
        featurizer, engine = prepare(problem, recipe, workspace)
        features = featurizer.featurize(problem.files, recipe.channel_block, engine)
        if only_features:
            return
        from ray import tune

        results = tune.Tuner(
            tune.with_parameters(trial, problem=problem, features=engine.share_features(features)),
            param_space={key: tune.grid_search(values) for key, values in SPACE.items()},
            run_config=tune.RunConfig(storage_path=storage, verbose=0),
        ).fit()
        assert not results.errors
        best = results.get_best_result("score", "max")
    print(json.dumps({"trials": [{"score": best.metrics["score"]}]}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=("cold", "warm", "plain"), help="plain: only that peer")
    parser.add_argument("--size", type=int, default=224, help="pixels")
    parser.add_argument("--fit", default="auto", help="features.fit")
    options = parser.parse_args()
    data = Path(os.environ["LABELFLEET_DATA"]) / "corel5k" / "train260.csv"
    settings = {"head.kind": "conv", "features.size": options.size, "features.fit": options.fit}
    if options.part == "plain":
        return plain_grid(data, settings, only_features=False)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if options.part == "cold":
            ours = time_sweep(data, settings, folder, "--cache", folder / "cache")
            name, peer = "12 train commands", time_trains(data, settings, folder)
        else:
            plain_grid(data, settings, only_features=True)
            pictures = ("--size", options.size, "--fit", options.fit)
            ours = time_sweep(data, settings, folder)
            name, peer = "plain Tune", timed("benchmarks.sweep", "plain", *pictures)
    print(f"{'':<20}{'seconds':>10}{'CPU seconds':>14}{'best score':>12}")
    for title, one in (("sweep", ours), (name, peer)):
        print(f"{title:<20}{one.seconds:>10.1f}{one.cpu_seconds:>14.1f}{one.score:>12.4f}")
    ratios = peer.seconds / ours.seconds, peer.cpu_seconds / ours.cpu_seconds
    print(f"{'ratio':<20}{ratios[0]:>10.2f}{ratios[1]:>14.2f}")


if __name__ == "__main__":
    main()
