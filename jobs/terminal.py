"""What commands show: logs and progress on stderr, results on stdout."""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping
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


def print_metrics(columns: Mapping[str, Mapping[str, float]]) -> None:
    """A line for each metric of the first column."""
    print(f"{'':<17}" + "".join(f"{title:>12}" for title in columns))
    for name in next(iter(columns.values())):
        print(f"{name:<17}" + "".join(f"{column[name]:>12.4f}" for column in columns.values()))
