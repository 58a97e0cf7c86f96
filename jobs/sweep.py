"""`labelfleet sweep`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from labelfleet.jobs.flags import DataArgument, JsonFlag
from labelfleet.jobs.terminal import printable
from labelfleet.jobs.train import print_summary
from labelfleet.orchestrator.data.options import DataOptions
from labelfleet.orchestrator.engines.resources import Resources
from labelfleet.orchestrator.workflows.options import RecipeOptions, TrainOptions
from labelfleet.orchestrator.workflows.sweeps.options import SearchOptions

if TYPE_CHECKING:
    from labelfleet.orchestrator.runs.leaderboard import Leaderboard

SHOWN = 30


def sweep(
    data: DataArgument,
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder to write.")],
    *,
    search: SearchOptions,
    recipe: RecipeOptions,
    options: TrainOptions,
    columns: DataOptions,
    resources: Resources,
    as_json: JsonFlag = False,
) -> None:
    """Try many recipes on one set of features, and keep the best."""
    from labelfleet.orchestrator.workflows.sweeps import sweeping

    result = sweeping.sweep(
        data,
        out,
        search=search,
        recipe=recipe,
        options=options,
        columns=columns,
        resources=resources,
    )
    if as_json:
        print(json.dumps(result.to_json()))
        return
    print(f"Ranked on {result.tuning_rows:,} tuning rows:")
    _print_leaderboard(result.leaderboard)
    print(f"\nThe winner is {printable(result.leaderboard.trials[0].name)}.")
    print_summary(result.best.summary)
    print(f"Wrote {out}: trials.csv, report.html, best.yaml and the run best")


def _print_leaderboard(board: "Leaderboard") -> None:
    headers, rows = board.table()
    lines = [list(map(printable, line)) for line in (headers, *rows[:SHOWN])]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    if len(rows) > SHOWN:
        print(f"and {len(rows) - SHOWN} more")
    for trial in board.failures:
        print(printable(f"Failed: {trial.name}: {trial.error}"))
