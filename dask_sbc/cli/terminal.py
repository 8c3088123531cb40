"""How a command's log messages reach the terminal, and how errors and signals become its exit status."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import click

from dask_sbc.errors import SbcError
from dask_sbc.process_state import ignoring_warnings

_GRACE_SECONDS = 2.0
_INTERRUPTED_MESSAGE = "Interrupted. Run the command again to go on from here."
_TRACKER_WARNING_FILTER = "ignore:resource_tracker"  # multiprocessing warns when it frees killed workers' resources
_DEFAULT_HANDLERS: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
_received_signals: list[int] = []
_TRACEBACK_VARIABLE = "DASK_SBC_TRACEBACK"
traceback_option = click.option(
    "--traceback", is_flag=True, envvar=_TRACEBACK_VARIABLE, show_envvar=True, help="Print the traceback of an error."
)


@contextmanager
def interruptible(grace: float = _GRACE_SECONDS) -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGINT or SIGTERM, and exit when the block ends or after `grace` seconds.

    That gives a command time to commit its work. Closing a cluster would wait for running tasks, which is needless,
    since stores survive a kill. The exit status is 128 plus the signal's number. A signal that is ignored, or already
    has a handler, is left alone.
    """
    is_main = threading.current_thread() is threading.main_thread()
    handled = [
        number for number, handler in _DEFAULT_HANDLERS.items() if is_main and signal.getsignal(number) is handler
    ]
    exit_lock = threading.Lock()

    def exit_now() -> NoReturn:
        exit_lock.acquire()
        for worker in multiprocessing.active_children():
            worker.kill()
        os.write(2, f"{_INTERRUPTED_MESSAGE}\n".encode())
        os._exit(128 + _received_signals[0])

    def interrupt(received: int, _: object) -> None:
        for number in handled:
            signal.signal(number, signal.SIG_IGN)
        _received_signals.append(received)
        logging.disable()  # interrupted libraries log errors that mean nothing to the user
        sys.unraisablehook = lambda _: None
        threading.Timer(grace, exit_now).start()
        raise KeyboardInterrupt

    if handled:
        os.environ.setdefault("PYTHONWARNINGS", _TRACKER_WARNING_FILTER)
    for number in handled:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        if _received_signals:  # a library may have turned the KeyboardInterrupt into another error
            if handled:
                exit_now()
            raise SystemExit(128 + _received_signals[0])  # an outer `interruptible` cleans up and exits
        for number in handled:
            signal.signal(number, _DEFAULT_HANDLERS[number])
        if handled and os.environ.get("PYTHONWARNINGS") == _TRACKER_WARNING_FILTER:
            del os.environ["PYTHONWARNINGS"]


class _TerminalHandler(logging.Handler):
    """Prints each log message on one line, and each warning only once. Errors are collected as `failures`."""

    def __init__(self) -> None:
        super().__init__()
        self.failures: list[str] = []
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno >= logging.ERROR:
            self.failures.append(message)
            _print_line(f"Failed: {message}")
        elif record.levelno < logging.WARNING:
            _print_line(message)
        elif message not in self._warned:
            self._warned.add(message)
            _print_line(f"Warning: {message}")


def _print_line(message: str) -> None:
    # A file's name may hold line breaks or terminal escapes.
    print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in message), file=sys.stderr, flush=True)


@contextmanager
def exiting_on_errors(with_traceback: bool, already_printed: Container[str] = ()) -> Iterator[None]:
    """Turn any error into one line and the exit status 2. Python's own status, 1, means a partial success here."""
    try:
        yield
    except (click.UsageError, click.exceptions.Exit, SystemExit):
        raise
    except KeyboardInterrupt:
        _print_line(_INTERRUPTED_MESSAGE)
        raise click.exceptions.Exit(128 + signal.SIGINT) from None
    except BaseException as error:
        if with_traceback:
            traceback.print_exc()
        if not isinstance(error, SbcError):
            advice = "" if with_traceback else f" (set {_TRACEBACK_VARIABLE}=1 to see where)"
            _print_line(f"Error: unexpected {type(error).__name__}: {' '.join(str(error).split())}{advice}")
        elif str(error) not in already_printed:
            _print_line(f"Error: {error}")
        raise click.exceptions.Exit(2) from None


class CommandGroup(click.Group):
    """Runs a command with the log on the terminal. The exit status is 1 if an item failed, and 2 after an error."""

    def invoke(self, context: click.Context) -> Any:
        handler, logger = _TerminalHandler(), logging.getLogger("dask_sbc")
        level = logger.level
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        try:
            with (
                exiting_on_errors(context.params["traceback"], handler.failures),
                ignoring_warnings("Image size .* exceeds limit"),  # Pillow's warning; we apply a limit of our own
                interruptible(),
            ):
                super().invoke(context)
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)
        context.exit(1 if handler.failures else 0)
