"""The report of a sweep."""

import os

from labelfleet.orchestrator.report.charts import Axis, Chart, Series
from labelfleet.orchestrator.report.evaluation_page import headline_metrics
from labelfleet.orchestrator.report.page import Grid, Table, fraction, render
from labelfleet.orchestrator.runs.leaderboard import Leaderboard, Sweep, Trial, shown

PREFERRED_AXES = ("pooling.window", "head.loss")
MOST_HEAT_VALUES = 20


def render_sweep(sweep: Sweep, source: str, recipe: str) -> str:
    board = sweep.leaderboard
    headers, rows = board.table()
    return render(
        "sweep.html",
        title=f"Sweep of {os.path.basename(source)}",
        sweep=sweep,
        board=board,
        summary=sweep.best.summary,
        headlines=headline_metrics(sweep.best),
        heat=heat_map(board),
        progress=_progress(board),
        table=Table(headers, rows, range(1, len(headers) - 3)),
        recipe=recipe,
    )


def heat_map(board: Leaderboard) -> Grid | None:
    """Over the first two listed keys; a cell shows the best of its trials."""
    listed = {
        key: list(dict.fromkeys(map(shown, axis)))
        for key, axis in board.axes.items()
        if isinstance(axis, list) and 1 < len(axis) <= MOST_HEAT_VALUES
    }
    keys = [key for key in dict.fromkeys((*PREFERRED_AXES, *listed)) if key in listed][:2]
    if not keys:
        return None
    swept = [trial for trial in board.trials if trial.point]
    scores = [trial.score or 0 for trial in swept if trial.score is not None]
    low, high = min(scores, default=0), max(scores, default=0)

    def cell(*values: str) -> tuple[str, float]:
        # A trial on which a key has no effect stands for all of that key's values.
        def lies_here(trial: Trial) -> bool:
            pairs = zip(keys, values, strict=False)
            return all(shown(trial.changes.get(key, value)) == value for key, value in pairs)

        best = next(filter(lies_here, swept), None)
        if best is None or best.score is None:
            return "failed" if best else "", 0
        shade = 0.1 + 0.9 * (best.score - low) / (high - low or 1)
        return fraction(best.score) + "*" * (best.status == "stopped"), shade

    across, down = keys[0], "".join(keys[1:])
    rows = listed.get(down, [""])
    cells = [[cell(column, row) for column in listed[across]] for row in rows]
    return Grid(f"{board.metric} on the tuning rows", across, down, listed[across], rows, cells)


def _progress(board: Leaderboard) -> Chart:
    series = []
    for status, style in (("finished", "first"), ("stopped", "second")):
        if own := [trial for trial in board.trials if trial.status == status]:
            numbers, scores = [t.number + 1 for t in own], [t.score or 0 for t in own]
            series.append(Series("dots", numbers, scores, style, status))
    x = Axis.linear("trial", max(trial.number for trial in board.trials) + 1, whole=True)
    y = Axis.linear(board.metric, max(trial.score or 0 for trial in board.trials))
    return Chart("Trials in order", "", x, y, series)
