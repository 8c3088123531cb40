"""How messages reach the terminal, and how a command's end becomes its exit status."""

import logging
import sys
from typing import Any

import click

from dask_sbc.cli.interrupt import FAREWELL, INTERRUPTED, interruptible
from dask_sbc.errors import SbcError
from dask_sbc.process_state import ignoring_warnings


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


class Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        messages, logger = _Messages(), logging.getLogger("dask_sbc")
        level = logger.level
        logger.addHandler(messages)
        logger.setLevel(logging.INFO)
        try:
            # Pillow warns of large images. We refuse them at a limit of our own.
            with ignoring_warnings("Image size .* exceeds limit"), interruptible():
                super().invoke(context)
        except SbcError as error:
            if str(error) not in messages.failures:
                _say(f"Error: {error}")
            context.exit(2)
        except KeyboardInterrupt:
            _say(FAREWELL)
            context.exit(INTERRUPTED)
        finally:
            logger.removeHandler(messages)
            logger.setLevel(level)
        context.exit(1 if messages.failures else 0)
