"""The metrics of a run, which its log lines, its record, the dashboard page and Prometheus all show."""

import re
import time
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, is_dataclass
from datetime import timedelta
from typing import Any

import msgspec

TOPIC = "sbc"
_UNFINISHED = ("running", "error", "interrupted")
_SECRET_NAME = re.compile(r"secret|token|password|credential|access.key|storage.options", re.IGNORECASE)
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s=]*=\S*")  # where a signed URL has its signature


@dataclass
class Metrics:
    """The counters and state of one run.

    `done` of `total` is the progress of the present stage, and `underway` what unfinished jobs add to it. `started` and
    `stage_started` are in seconds since 1970. `likelihoods` has EM's at each iteration.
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
    likelihoods: tuple[float, ...] = ()
    latest_flagged: tuple[tuple[str, float], ...] = ()
    latest_failures: tuple[str, ...] = ()

    def close_stage(self) -> None:
        """Add the time since `stage_started` to the present stage's total."""
        now = time.time()
        if self.stage:  # a new dict, because another thread may be reading the old one
            spent = self.stage_seconds.get(self.stage, 0) + now - self.stage_started
            self.stage_seconds = self.stage_seconds | {self.stage: spent}
        self.stage_started = now

    def end(self, outcome: str, error: str | None = None) -> None:
        """Set the outcome, unless one is set: an error while the cluster closes must not mark finished work failed."""
        if self.outcome == "running":
            self.close_stage()
            self.outcome, self.error = outcome, error

    def snapshot(self) -> dict[str, Any]:
        """The metrics and the rates derived from them, as JSON types without credentials."""
        now, done, total = time.time(), self.done + self.underway, self.total
        seconds = max(now - self.started, 1e-6)
        has_pace = self.outcome == "running" and done > 0
        rates = {
            "seconds": seconds,
            "frames_per_second": self.frames / seconds,
            "progress": 1 if self.outcome not in _UNFINISHED else min(done / total, 1) if total else 0,
            "likelihood": self.likelihoods[-1] if self.likelihoods else None,
            "seconds_left": max(total - done, 0) / done * (now - self.stage_started) if has_pace else None,
        }
        return dict(publishable(asdict(self) | rates))


def publishable(value: Any) -> Any:
    """A value in JSON's types, without credentials. An object of an unknown type gives only its URL or its type."""
    if isinstance(value, str):  # a file's name need not be valid Unicode
        return _QUERY.sub(r"\1", _LOGIN.sub("", value)).encode(errors="backslashreplace").decode()
    if hasattr(value, "dtype") and getattr(value, "shape", None) == ():
        return value.item()
    if value is None or isinstance(value, int | float):
        return value
    if hasattr(value, "url") or hasattr(value, "__fspath__"):
        return publishable(str(getattr(value, "url", value)))
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    elif is_dataclass(value):
        value = vars(value)
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {
            publishable(str(name)): "(withheld)" if _SECRET_NAME.search(str(name)) else publishable(inner)
            for name, inner in value.items()
        }
    if isinstance(value, list | tuple):
        return [publishable(inner) for inner in value]
    return f"({type(value).__name__})"


def clock(seconds: float) -> str:
    """A duration as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))
