"""`labelfleet sweep`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from jobs.flags import (
    DataArgument,
    JsonFlag,
    LabelNames,
    RecipeFlags,
    SkipBadImages,
    Thumbnails,
    as_keywords,
)
from jobs.terminal import printable
from jobs.train import print_summary
from orchestrator.data.options import DataOptions
from orchestrator.engines.resources import Resources

if TYPE_CHECKING:
    from orchestrator.sweeps.leaderboard import Leaderboard

SHOWN = 30


def sweep(
    data: DataArgument,
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder to write.")],
    recipe: RecipeFlags,
    columns: DataOptions,
    resources: Resources,
    space: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Recipe keys with values; default: window and loss."),
    ] = None,
    search: Annotated[
        str | None,
        typer.Option(metavar="grid|random|optuna", help="Default: a grid, or random for ranges."),
    ] = None,
    trials: Annotated[
        int | None, typer.Option(metavar="N", help="Default: the whole grid, or 20.")
    ] = None,
    time_budget: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Start no trial after so long.")
    ] = None,
    early_stopping: Annotated[
        bool, typer.Option(help="Stop weak neural trials after a few epochs.")
    ] = True,
    valid: Annotated[
        str | None, typer.Option(metavar="DATA", help="Rows to validate on, never trained on.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace or extend a finished sweep.")
    ] = False,
    skip_bad_images: SkipBadImages = False,
    label_names: LabelNames = None,
    thumbnails: Thumbnails = False,
    as_json: JsonFlag = False,
) -> None:
    """Try many recipes on one set of features, and keep the best."""
    from orchestrator.sweeps import sweeping

    result = sweeping.sweep(
        data,
        out,
        space=space,
        search=search,
        trials=trials,
        time_budget=time_budget,
        early_stopping=early_stopping,
        valid=valid,
        overwrite=overwrite,
        skip_bad_images=skip_bad_images,
        label_names=label_names,
        thumbnails=thumbnails,
        **recipe.keywords(),
        **as_keywords(columns, resources),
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
