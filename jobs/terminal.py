"""What commands show: logs and progress on stderr, results on stdout."""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from labelfleet.orchestrator.engines import progress


def printable(text: str) -> str:
    """Labels and file names are the user's text, and must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr)


def report_to_stderr() -> None:
    logger = logging.getLogger("labelfleet")
    logger.handlers, logger.propagate = [_Stderr()], False
    logger.setLevel(logging.INFO)
    if sys.stderr.isatty():
        progress.display.set(_bar)


@contextmanager
def _bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    from rich import progress as bars
    from rich.console import Console

    with bars.Progress(
        bars.TextColumn("{task.description:<20}"),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        redirect_stdout=False,
        disable=not total,
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda steps: bar.advance(task, steps)


def print_metrics(
    columns: Mapping[str, Mapping[str, float]],
    intervals: Mapping[str, Sequence[float]] | None = None,
) -> None:
    """A line for each metric of the first column, which `intervals` belong to."""
    names = list(next(iter(columns.values())))
    table = [[f"{'':<17}", *(f"{name:<17}" for name in names)]]
    for title, column in columns.items():
        table.append([f"{title:>12}", *(f"{column[name]:>12.4f}" for name in names)])
    if intervals:
        ranges = ("  {:.4f} to {:.4f}".format(*intervals[name]) for name in names)
        table.insert(2, [f"{'95% interval':>18}", *ranges])
    for line in zip(*table, strict=True):
        print("".join(line))
