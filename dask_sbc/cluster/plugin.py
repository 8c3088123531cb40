"""A scheduler plugin that keeps the latest metrics of each command and output, and serves them to Prometheus."""

import time
from collections.abc import Iterator
from typing import Any

from distributed import Scheduler, SchedulerPlugin
from prometheus_client.core import GaugeMetricFamily, Metric

from dask_sbc.cluster.metrics import TOPIC

_MOST_RUNS = 100
_OUTCOMES = ("running", "done", "items failed", "not delivered", "error", "interrupted", "lost")
# The Prometheus name and help of each field of a snapshot. They are gauges, since every run starts from nothing.
_METRICS = {
    "items_done": ("items_done", "Items that the run has finished"),
    "items_failed": ("items_failed", "Items that have failed"),
    "items_skipped": ("items_skipped", "Items that were up to date"),
    "items_flagged": ("items_flagged", "Items that the run has flagged"),
    "events_delivered": ("events_delivered", "Events that the run has delivered to its receiver"),
    "events_undelivered": ("events_undelivered", "Events that the receiver has not taken, kept for the next run"),
    "frames": ("frames", "Frames that the run has finished"),
    "frames_per_second": ("frames_per_second", "Frames over the time since the run began"),
    "progress": ("progress_ratio", "The share of the present stage that is done"),
    "seconds_left": ("remaining_seconds", "The time that the present stage still needs, at its pace so far"),
    "seconds": ("duration_seconds", "The time that the run has taken"),
    "started": ("start_time_seconds", "When the run began, since 1970"),
    "likelihood": ("em_log_likelihood", "EM's mean log-likelihood, in nats a mask"),
}


class MetricsPlugin(SchedulerPlugin):
    """Both a plugin of the scheduler and a collector for Prometheus."""

    name = "sbc-board"

    def __init__(self) -> None:
        self._runs: dict[tuple[str, str], dict[str, Any]] = {}

    @property
    def runs(self) -> list[dict[str, Any]]:
        """The latest snapshot of each run: running ones first, and then the newest first."""
        return sorted(self._runs.values(), key=lambda run: (run["outcome"] != "running", -run["started"]))

    def log_event(self, topic: str, msg: Any) -> None:
        if topic != TOPIC:
            return
        key = msg["command"], msg["output"]
        self._runs.pop(key, None)
        self._runs[key] = msg | {"heard": time.monotonic()}
        if len(self._runs) > _MOST_RUNS:
            del self._runs[next(iter(self._runs))]

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for run in self._runs.values():
            if run["client"] == client and run["outcome"] == "running":
                run.update(outcome="lost", seconds_left=None)

    def describe(self) -> list[Metric]:
        """Register no metric names with Prometheus, so that several schedulers may share a process."""
        return []

    def collect(self) -> Iterator[Metric]:
        for field, (name, meaning) in _METRICS.items():
            gauge = GaugeMetricFamily(f"sbc_{name}", meaning, labels=["command", "output"])
            for labels, run in self._runs.items():
                if run[field] is not None:
                    gauge.add_metric(labels, run[field])
            yield gauge
        gauge = GaugeMetricFamily("sbc_outcome", "1 for the run's outcome", labels=["command", "output", "outcome"])
        for labels, run in self._runs.items():
            for outcome in _OUTCOMES:
                gauge.add_metric([*labels, outcome], run["outcome"] == outcome)
        yield gauge
