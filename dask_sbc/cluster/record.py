"""The JSON record that a run leaves in its store, or beside its table."""

import logging
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import msgspec

import dask_sbc
from dask_sbc.cluster.metrics import Metrics, publishable
from dask_sbc.errors import SbcError
from dask_sbc.store.folder import Folder

logger = logging.getLogger(__name__)
RUNS = "runs"
_TRANSIENT = ("stage_started", "done", "underway", "total", "seconds_left", "likelihoods")


@contextmanager
def recording(metrics: Metrics, file: Folder | None, settings: Mapping[str, Any] | None) -> Iterator[None]:
    """Write the run's record before and after the block, so that a killed run leaves one that says "running"."""
    write_record(metrics, file, settings)
    try:
        with concluding(metrics):
            yield
    finally:
        write_record(metrics, file, settings)


@contextmanager
def concluding(metrics: Metrics) -> Iterator[None]:
    """Set the run's outcome from how the block ends: done, items failed, not delivered, interrupted or error."""
    try:
        yield
    except KeyboardInterrupt:
        metrics.end("interrupted")
        raise
    except BaseException as error:
        # Only our own messages are known to hold nothing private.
        metrics.end("error", str(error) if isinstance(error, SbcError) else type(error).__name__)
        raise
    metrics.end("items failed" if metrics.items_failed else "not delivered" if metrics.events_undelivered else "done")


def record_in(store: Folder, metrics: Metrics) -> Folder:
    """The path of a run's record in a store."""
    return store / f"{RUNS}/{datetime.fromtimestamp(metrics.started, UTC):%Y%m%dT%H%M%SZ}-{metrics.id}.json"


def remove_records(store: Folder, before: datetime) -> None:
    """Remove the records of the runs that began before this time in UTC."""
    for name in (store / RUNS).names():
        if re.fullmatch(r"\d{8}T\d{6}Z-\w+\.json", name) and name < f"{before:%Y%m%dT%H%M%SZ}":
            store.remove(f"{RUNS}/{name}")


def record_beside(table: Folder) -> Folder:
    """The path of the record of a run that writes a table. The next run replaces both."""
    return Folder(f"{table.url}.run.json")


def write_record(metrics: Metrics, file: Folder | None, settings: Mapping[str, Any] | None) -> None:
    if file is None:
        return
    record = {name: value for name, value in metrics.snapshot().items() if name not in _TRANSIENT} | {
        "started": datetime.fromtimestamp(metrics.started, UTC),
        "ended": None if metrics.outcome == "running" else datetime.now(UTC),
        "version": dask_sbc.__version__,
        "host": socket.gethostname(),
        "settings": publishable(settings or {}),
    }
    text = msgspec.json.format(msgspec.json.encode(record)) + b"\n"
    try:
        file.write("", text)
    except SbcError as error:  # it must not hide the run's own error, nor undo its success
        logger.warning("the run's record is not up to date: %s", error)
