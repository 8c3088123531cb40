"""How messages reach the terminal, and how a command's end becomes its exit status."""

import logging
import sys
import traceback
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import click

from dask_sbc.cli.interrupt import FAREWELL, INTERRUPTED, interruptible
from dask_sbc.errors import SbcError
from dask_sbc.process_state import ignoring_warnings

TRACEBACK = "DASK_SBC_TRACEBACK"
traceback_option = click.option(
    "--traceback", is_flag=True, envvar=TRACEBACK, show_envvar=True, help="Print the traceback of an error."
)


class _Messages(logging.Handler):
    """Writes one line for each message, and counts the items that failed."""

    def __init__(self) -> None:
        super().__init__()
        self.failures: list[str] = []
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            if record.getMessage() in self._warned:
                return
            self._warned.add(record.getMessage())
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        if record.levelno >= logging.ERROR:
            self.failures.append(record.getMessage())
            prefix = "Failed: "
        _say(prefix + record.getMessage())


def _say(message: str) -> None:
    # A file's name may hold line breaks or terminal escapes.
    print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in message), file=sys.stderr, flush=True)


@contextmanager
def exiting_on_errors(with_traceback: bool, already_said: Container[str] = ()) -> Iterator[None]:
    """Turn any error into one line and the exit status 2. Python's own status of 1 would say that the rest is done."""
    try:
        yield
    except (click.UsageError, click.exceptions.Exit, SystemExit):
        raise
    except KeyboardInterrupt:
        _say(FAREWELL)
        raise click.exceptions.Exit(INTERRUPTED) from None
    except BaseException as error:
        if with_traceback:
            traceback.print_exc()
        if not isinstance(error, SbcError):
            advice = "" if with_traceback else f" (set {TRACEBACK}=1 to see where)"
            _say(f"Error: unexpected {type(error).__name__}: {' '.join(str(error).split())}{advice}")
        elif str(error) not in already_said:
            _say(f"Error: {error}")
        raise click.exceptions.Exit(2) from None


class Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        messages, logger = _Messages(), logging.getLogger("dask_sbc")
        level = logger.level
        logger.addHandler(messages)
        logger.setLevel(logging.INFO)
        try:
            with (
                exiting_on_errors(context.params["traceback"], messages.failures),
                ignoring_warnings("Image size .* exceeds limit"),  # Pillow's; we refuse them at a limit of our own
                interruptible(),
            ):
                super().invoke(context)
        finally:
            logger.removeHandler(messages)
            logger.setLevel(level)
        context.exit(1 if messages.failures else 0)
