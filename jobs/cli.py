"""The `labelfleet` program: its commands, and how it ends."""

import atexit
import gc
import os
import signal
import sys

import typer

from labelfleet.jobs import (
    cache,
    compare,
    cv,
    demo,
    evaluate,
    export,
    finetune,
    inspect,
    predict,
    review,
    serve,
    sweep,
    train,
)
from labelfleet.jobs.flags import as_flag
from labelfleet.jobs.terminal import printable, report_to_stderr
from labelfleet.orchestrator.config.options import with_keywords
from labelfleet.workers.errors import UserError

app = typer.Typer(
    help="Classification with many labels, trained in parallel on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    inspect.inspect,
    train.train,
    predict.predict,
    evaluate.evaluate,
    compare.compare,
    review.review,
    cv.cv,
    sweep.sweep,
    finetune.finetune,
    serve.serve,
    export.export,
    cache.cache,
):
    app.command()(with_keywords(command, as_flag))

INTERRUPTED = 130


def main() -> None:
    report_to_stderr()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    atexit.register(_skip_last_collection)
    try:
        app(prog_name="labelfleet")
    except (UserError, OSError, MemoryError) as error:
        print(f"Error: {printable(str(error) or 'out of memory')}", file=sys.stderr)
        _exit(2 if isinstance(error, UserError) else 1)
    except SystemExit as stop:
        if stop.code == INTERRUPTED:
            print("Interrupted. The same command goes on from here.", file=sys.stderr)
            _exit(INTERRUPTED)
        raise


def _skip_last_collection() -> None:
    """Searching torch's objects for cycles would delay the exit by 0.7 s."""
    if "triton" not in sys.modules:  # which would print a report of leaks
        gc.freeze()


def _exit(code: int) -> None:
    """Leave now: Python would wait for the local engine's threads, which cannot be stopped."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
