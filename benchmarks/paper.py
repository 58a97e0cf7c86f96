"""The paper's Tables 1 and 2: four ways to cluster labels, two losses and three merges.

    LABELFLEET_DATA=DIR python -m benchmarks.paper [--figure FILE]
    python -m benchmarks.paper --train FILE --test FILE --size 800 --clusters 50 [--set KEY=VALUE]

Every model is the `paper` recipe. It learns from four fifths of the training file, stops early on
rows of the rest, and is then scored on the test file. With --results, finished fits are kept in a
file, and the same command goes on from there.
"""

import argparse
import itertools
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from labelfleet.jobs.terminal import report_to_stderr
from labelfleet.orchestrator.config.loading import load_recipe, parse_settings, vary
from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.data.reading import read_dataset
from labelfleet.orchestrator.engines.base import Engine
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.features.images.scan import usable_rows
from labelfleet.orchestrator.features.workspace import Workspace
from labelfleet.orchestrator.pipeline.assessment import assess, in_scope
from labelfleet.orchestrator.pipeline.fitted import Fitted
from labelfleet.orchestrator.pipeline.fitting import fit_problem
from labelfleet.orchestrator.pipeline.inference import Scores
from labelfleet.orchestrator.pipeline.problem import Problem, read_problem
from labelfleet.orchestrator.scoring.decisions import tune_rule
from labelfleet.orchestrator.workflows.training import prepare
from labelfleet.workers.features import Features
from labelfleet.workers.targets import Targets

STRATEGIES = {
    "none": "None",
    "random": "Random",
    "redundant": "Random, redundant",
    "occurrences": "By occurrences",
}
LOSSES = {"bce": "BCE", "propensity": "Propensity"}
MERGES = ("indicator", "average", "majority")
PAPER_MERGE = {"bce": "indicator", "propensity": "average"}  # what its Table 1 shows
SCORE_EDGES = np.linspace(0, 1, 51)

Result = dict[str, Any]


def fit_and_test(
    problem: Problem, engine: Engine, recipe: Recipe, both: list[Features], truth: Targets
) -> Iterator[Result]:
    """One fit, scored under each merge that can differ. `both` are training and test features."""
    fitted = fit_problem(problem, both[0], recipe, engine)
    truth = in_scope(truth, fitted.schema, recipe)
    # As in the paper; saying nothing about an image with none of the labels would score 1.
    tagged = np.unique(truth.positives.nonzero()[0])
    truth, features = truth.take(tagged), Features.of(both[1].take(tagged))
    [member] = fitted.members
    for merge in MERGES if recipe.clusters.strategy == "redundant" else [recipe.merge]:
        merged = replace(fitted, members=[replace(member, merge=merge)])
        scores = list(Scores(merged, features, engine).blocks())
        found = assess(merged, scores.copy, truth)
        result = found.metrics | {"merge": merge}
        result["tags"] = sum(one["predicted"] for one in found.details.values()) / len(truth)
        result["epochs"] = float(np.mean([model.info["epochs"] for model in member.models]))
        if merge == recipe.merge:  # the validation scores were merged in this way only
            tuned = with_tuned_rule(fitted, problem.learned_targets(recipe))
            result["tuned_f1"] = assess(tuned, scores.copy, truth).metrics["samples_f1"]
            positive = truth.positives[:, : fitted.schema.n_outputs].toarray()
            result["true_scores"] = _histogram(np.concatenate(scores)[positive])
            result["false_scores"] = _histogram(np.concatenate(scores)[~positive])
        yield result


def with_tuned_rule(fitted: Fitted, targets: Targets) -> Fitted:
    held = fitted.held_out
    assert held is not None
    rule = tune_rule(held.scores, targets.take(held.rows), "samples_f1")
    return replace(fitted, rule=rule)


def _histogram(scores: np.ndarray) -> list[int]:
    return np.histogram(scores, SCORE_EDGES)[0].tolist()


def run(options: argparse.Namespace) -> list[Result]:
    settings = {"features.size": options.size, "clusters.count": options.clusters}
    settings |= {"validation.refit": False} | parse_settings(options.set)
    base = load_recipe("paper", settings)
    experiment = json.dumps([options.train, options.test, settings])
    kept = options.results
    lines = kept.read_text().splitlines() if kept and kept.exists() else []
    results = [one for one in map(json.loads, lines) if one["experiment"] == experiment]
    results = [one for one in results if one["seed"] < options.seeds]
    done = {(one["seed"], one["loss"], one["strategy"]) for one in results}
    cells = itertools.product(range(options.seeds), LOSSES, STRATEGIES)
    if not (left := [cell for cell in cells if cell not in done]):
        return results
    with Workspace(Resources(engine=options.engine)) as workspace:
        problem = read_problem([options.train], base, DataOptions(), workspace)
        test = read_dataset(options.test, DataOptions(), problem.data.layout)
        test, _ = usable_rows(test, workspace, skip=False)
        featurizer, engine = prepare(problem, base, workspace, len(left))
        parts = (problem.files, [test])
        features = [featurizer.featurize(files, base.channel_block, engine) for files in parts]
        for seed, loss, strategy in left:
            changes = {"seed": seed, "head.loss": loss, "clusters.strategy": strategy}
            recipe = vary(base, changes | {"merge": PAPER_MERGE[loss]})
            cell = {"experiment": experiment, "seed": seed, "loss": loss, "strategy": strategy}
            new = [cell | r for r in fit_and_test(problem, engine, recipe, features, test.targets)]
            results += new
            print(f"{seed} {loss} {strategy}: F1 {new[0]['samples_f1']:.3f}", file=sys.stderr)
            if kept:
                with kept.open("a") as file:
                    file.writelines(json.dumps(one) + "\n" for one in new)
    return results


def select(results: list[Result], strategy: str, loss: str, merge: str) -> list[Result]:
    wanted = (strategy, loss, merge)
    return [one for one in results if (one["strategy"], one["loss"], one["merge"]) == wanted]


def print_table(first: str, rows: dict[tuple[str, str], list[Result]], **columns: str) -> None:
    """Markdown: the mean over the seeds, and their standard deviation."""
    print(f"\n| {first} | Loss | " + " | ".join(columns.values()) + " |")
    print("| --- " * (2 + len(columns)) + "|")
    for (title, loss), seeds in rows.items():
        cells = []
        for name in columns:
            values, digits = [one[name] for one in seeds], 1 if name == "tags" else 3
            spread = f" ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else ""
            cells.append(f"{np.mean(values):.{digits}f}{spread}")
        print(f"| {title} | {LOSSES[loss]} | " + " | ".join(cells) + " |")


def print_tables(results: list[Result]) -> None:
    decided = {"precision": "Precision", "recall": "Recall", "samples_f1": "F1"}
    decided["tags"] = "Tags an image"
    by_strategy = {
        (title, loss): select(results, strategy, loss, PAPER_MERGE[loss])
        for strategy, title in STRATEGIES.items()
        for loss in LOSSES
    }
    by_merge = {
        (merge.capitalize(), loss): select(results, "redundant", loss, merge)
        for merge in MERGES
        for loss in LOSSES
    }
    print_table("Clusters", by_strategy, **decided)
    print_table("Merge", by_merge, **decided)
    print_table("Clusters", by_strategy, tuned_f1="F1, tuned threshold", map="mAP", p_at_5="P@5")


def draw_loss(results: list[Result], file: Path) -> None:
    """The paper's loss as a function of the score, and where it leaves the test scores."""
    import torch
    from matplotlib.figure import Figure

    from labelfleet.workers.heads.losses import paper_propensity

    figure = Figure(figsize=(11, 3.2), layout="constrained")
    shape, *spreads = figure.subplots(1, 3)
    scores = torch.linspace(0.001, 0.999, 999)
    for truth, name in ((1.0, "true tag"), (0.0, "absent tag")):
        values = paper_propensity(scores.logit(), torch.tensor(truth), torch.tensor(1.0))
        shape.plot(scores, values, label=name)
    shape.set(title="The propensity loss, at propensity 1", xlabel="score", ylim=(0, 0.2))
    spreads[1].sharey(spreads[0])
    for axes, (loss, title) in zip(spreads, LOSSES.items(), strict=True):
        seeds = select(results, "random", loss, PAPER_MERGE[loss])
        for key in ("true_scores", "false_scores"):
            axes.stairs(np.sum([one[key] for one in seeds], 0), SCORE_EDGES, linewidth=1.5)
        axes.set(title=f"Test scores: {title}", xlabel="score", ylabel="cells", yscale="log")
    spreads[0].legend(*shape.get_legend_handles_labels())
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--train", help="default: Corel5k's, under LABELFLEET_DATA")
    parser.add_argument("--test")
    parser.add_argument("--size", type=int, default=128, help="pixels; the paper has 800")
    parser.add_argument("--clusters", type=int, default=10, help="the paper has 50")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--engine", choices=("ray", "local"))
    parser.add_argument("--results", type=Path, help="a file that keeps finished fits")
    parser.add_argument("--figure", type=Path, help="where to draw what the propensity loss does")
    options = parser.parse_args()
    if not options.train and not options.test and "LABELFLEET_DATA" in os.environ:
        folder = Path(os.environ["LABELFLEET_DATA"]) / "corel5k"
        options.train, options.test = str(folder / "train260.csv"), str(folder / "test260.csv")
    if not options.train or not options.test:
        parser.error("give --train and --test, or set LABELFLEET_DATA")
    report_to_stderr()
    results = run(options)
    print_tables(results)
    if options.figure:
        draw_loss(results, options.figure)


if __name__ == "__main__":
    main()
