"""The JSON record that a run leaves in its store, or beside its table."""

import logging
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import msgspec

import dask_sbc
from dask_sbc.cluster.figures import Figures, publishable
from dask_sbc.errors import SbcError
from dask_sbc.store.folder import Folder

logger = logging.getLogger(__name__)
RUNS = "runs"
_PASSING = ("stage_started", "done", "total", "seconds_left")


@contextmanager
def recording(figures: Figures, file: Folder | None, settings: Mapping[str, Any] | None) -> Iterator[None]:
    """The record is also written at the start, so that a run that is killed leaves one that says "running"."""
    write_record(figures, file, settings)
    try:
        with concluding(figures):
            yield
    finally:
        write_record(figures, file, settings)


@contextmanager
def concluding(figures: Figures) -> Iterator[None]:
    """Note how the block ends as the run's outcome."""
    try:
        yield
    except KeyboardInterrupt:
        figures.end("interrupted")
        raise
    except BaseException as error:
        # Only our own messages are known to hold nothing private.
        figures.end("error", str(error) if isinstance(error, SbcError) else type(error).__name__)
        raise
    figures.end("items failed" if figures.items_failed else "done")


def record_in(store: Folder, figures: Figures) -> Folder:
    return store / f"{RUNS}/{datetime.fromtimestamp(figures.started, UTC):%Y%m%dT%H%M%SZ}-{figures.id}.json"


def record_beside(table: Folder) -> Folder:
    """Like the table, it is replaced by the next run."""
    return Folder(f"{table.url}.run.json")


def write_record(figures: Figures, file: Folder | None, settings: Mapping[str, Any] | None) -> None:
    if file is None:
        return
    record = {name: value for name, value in figures.snapshot().items() if name not in _PASSING} | {
        "started": datetime.fromtimestamp(figures.started, UTC),
        "ended": None if figures.outcome == "running" else datetime.now(UTC),
        "version": dask_sbc.__version__,
        "host": socket.gethostname(),
        "settings": publishable(settings or {}),
    }
    text = msgspec.json.format(msgspec.json.encode(record)) + b"\n"
    try:
        file.write("", text)
    except SbcError as error:  # it must not hide the run's own error, nor undo its success
        logger.warning("the run's record is not up to date: %s", error)
