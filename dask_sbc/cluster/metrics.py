"""A run's metrics, which its log, the dashboard and Prometheus show, and the JSON record that it leaves of them."""

import logging
import re
import socket
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, is_dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

import dask_sbc
from dask_sbc.errors import SbcError
from dask_sbc.media.source import escape_name
from dask_sbc.store.folder import Folder

logger = logging.getLogger(__name__)
TOPIC = "sbc"
RUNS = "runs"
_NOT_RECORDED = ("stage_started", "done", "underway", "total", "seconds_left", "likelihoods", "is_endless")
_UNFINISHED = ("running", "error", "interrupted")
_SECRET_NAME = re.compile(r"secret|token|password|credential|access.key|storage.options", re.IGNORECASE)
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s=]*=\S*")  # where a signed URL has its signature


@dataclass
class Metrics:
    """The counters and state of one run.

    `done` of `total` is the progress of the current stage, and `underway` is what running tasks have reported besides.
    `started` and `stage_started` are in seconds since 1970. `likelihoods` has EM's log-likelihood at each iteration.
    A run that `is_endless` works in `rounds`. Its camera has given nothing for `silent_seconds`, and `backlog` files
    wait.
    """

    command: str
    output: str = ""
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    started: float = field(default_factory=time.time)
    outcome: str = "running"
    error: str | None = None
    stage: str = ""
    stage_started: float = field(default_factory=time.time)
    stage_seconds: dict[str, float] = field(default_factory=dict)
    done: float = 0
    underway: float = 0
    total: float = 0
    items_done: int = 0
    items_skipped: int = 0
    items_failed: int = 0
    items_flagged: int = 0
    events_delivered: int = 0
    events_undelivered: int = 0
    frames: int = 0
    is_endless: bool = False
    rounds: int = 0
    silent_seconds: float | None = None
    backlog: int | None = None
    likelihoods: tuple[float, ...] = ()
    latest_flagged: tuple[tuple[str, float], ...] = ()
    latest_failures: tuple[str, ...] = ()

    def close_stage(self) -> None:
        """Add the time since `stage_started` to the current stage's total."""
        now = time.time()
        if self.stage:  # a new dict, because another thread may be reading the old one
            spent = self.stage_seconds.get(self.stage, 0) + now - self.stage_started
            self.stage_seconds = self.stage_seconds | {self.stage: spent}
        self.stage_started = now

    @contextmanager
    def setting_outcome(self) -> Iterator[None]:
        """Set the outcome from how the block ends, unless the block has set one."""
        try:
            yield
        except KeyboardInterrupt:
            self.outcome = "interrupted"
            raise
        except BaseException as error:
            self.outcome = "error"
            # Only our own messages are known to hold nothing private.
            self.error = str(error) if isinstance(error, SbcError) else type(error).__name__
            raise
        finally:
            self.close_stage()
        if self.outcome == "running":
            self.outcome = (
                "items failed" if self.items_failed else "not delivered" if self.events_undelivered else "done"
            )

    def snapshot(self) -> dict[str, Any]:
        """The metrics and the rates derived from them, as JSON types without credentials."""
        now, done, total = time.time(), self.done + self.underway, self.total
        seconds = max(now - self.started, 1e-6)
        has_rate = self.outcome == "running" and done > 0
        rates = {
            "seconds": seconds,
            "frames_per_second": self.frames / seconds,
            "progress": 1 if self.outcome not in _UNFINISHED else min(done / total, 1) if total else 0,
            "likelihood": self.likelihoods[-1] if self.likelihoods else None,
            "seconds_left": max(total - done, 0) / done * (now - self.stage_started) if has_rate else None,
        }
        return dict(redacted(asdict(self) | rates))


def redacted(value: Any) -> Any:
    """A value in JSON's types, without credentials. An object of an unknown type gives only its URL or its type."""
    if isinstance(value, str):  # a file's name need not be valid Unicode
        return escape_name(_QUERY.sub(r"\1", _LOGIN.sub("", value)))
    if hasattr(value, "dtype") and getattr(value, "shape", None) == ():
        return value.item()
    if value is None or isinstance(value, int | float):
        return value
    if hasattr(value, "url") or hasattr(value, "__fspath__"):
        return redacted(str(getattr(value, "url", value)))
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    elif is_dataclass(value):
        value = vars(value)
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {
            redacted(str(name)): "(withheld)" if _SECRET_NAME.search(str(name)) else redacted(inner)
            for name, inner in value.items()
        }
    if isinstance(value, list | tuple):
        return [redacted(inner) for inner in value]
    return f"({type(value).__name__})"


def format_duration(seconds: float) -> str:
    """A duration as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))


def remove_records(store: Folder, before: datetime) -> None:
    """Remove the records of the runs that began before this time in UTC."""
    for name in (store / RUNS).names():
        if re.fullmatch(r"\d{8}T\d{6}Z-\w+\.json", name) and name < f"{before:%Y%m%dT%H%M%SZ}":
            store.remove(f"{RUNS}/{name}")


def write_record(metrics: Metrics, store: Folder | None, table: Folder | None, settings: Mapping[str, Any]) -> None:
    """Write a run's record: to a file of its own in its store, or else beside its table, over the last run's."""
    started = datetime.fromtimestamp(metrics.started, UTC)
    if store:
        file = store / f"{RUNS}/{started:%Y%m%dT%H%M%SZ}-{metrics.id}.json"
    elif table:
        file = Folder(f"{table.url}.run.json")
    else:
        return
    record = {name: value for name, value in metrics.snapshot().items() if name not in _NOT_RECORDED} | {
        "started": started,
        "ended": None if metrics.outcome == "running" else datetime.now(UTC),
        "version": dask_sbc.__version__,
        "host": socket.gethostname(),
        "settings": redacted(settings),
    }
    text = msgspec.json.format(msgspec.json.encode(record)) + b"\n"
    try:
        file.write("", text)
    except SbcError as error:  # it must not hide the run's own error, nor undo its success
        logger.warning("the run's record is not up to date: %s", error)
