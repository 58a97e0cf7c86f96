"""How the library reports progress. It logs lines, unless a command installs a display."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[int], None]
Display = Callable[[str, int], AbstractContextManager[Advance]]

SECONDS_BETWEEN_LINES = 10
log = logging.getLogger(__name__)


@contextmanager
def logged_lines(title: str, total: int) -> Iterator[Advance]:
    start = last = time.monotonic()
    done = 0

    def advance(steps: int) -> None:
        nonlocal done, last
        done, now = done + steps, time.monotonic()
        if done >= total:
            log.info("%s: %d/%d in %.1f s", title, done, total, now - start)
        elif now - last >= SECONDS_BETWEEN_LINES:
            log.info(
                "%s: %d/%d, %.0f s left", title, done, total, (now - start) * (total / done - 1)
            )
            last = now

    yield advance


display: ContextVar[Display] = ContextVar("display", default=logged_lines)


def track(title: str, total: int) -> AbstractContextManager[Advance]:
    return display.get()(title, total)


@contextmanager
def silenced() -> Iterator[None]:
    """For trial fits: only the final one reports its progress and its warnings."""
    logger = logging.getLogger("labelfleet")
    level, before = logger.level, display.set(lambda *_: nullcontext(lambda _: None))
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
        display.reset(before)
