"""The scheduler's preload, which adds a dashboard page and Prometheus metrics.

Use it as `dask scheduler --preload dask_sbc.cluster.dashboard`. The page is plain HTML, so it costs the scheduler
nothing while nobody looks at it.
"""

import asyncio
import math
import re
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, cast

from distributed import Scheduler, SchedulerPlugin
from jinja2 import ChoiceLoader, Environment, PackageLoader
from prometheus_client import REGISTRY
from prometheus_client.core import GaugeMetricFamily, Metric
from tornado import web

from dask_sbc.cluster.metrics import TOPIC, format_duration

PAGE = "composition"
_MAX_RUNS, _POLL_SECONDS = 1000, 2.5
_OUTCOMES = ("running", "done", "items failed", "not delivered", "error", "interrupted", "lost")
# The Prometheus name and help of each field of a snapshot. They are gauges, since every run starts from zero.
_METRICS = {
    "items_done": ("items_done", "Items that the run has finished"),
    "items_failed": ("items_failed", "Items that have failed"),
    "items_skipped": ("items_skipped", "Items that were up to date"),
    "items_flagged": ("items_flagged", "Items that the run has flagged"),
    "events_delivered": ("events_delivered", "Events that the run has delivered to its receiver"),
    "events_undelivered": ("events_undelivered", "Events that the receiver has not taken, kept for the next run"),
    "frames": ("frames", "Frames that the run has finished"),
    "frames_per_second": ("frames_per_second", "Frames over the time since the run began"),
    "progress": ("progress_ratio", "The fraction of the current stage that is done"),
    "seconds_left": ("remaining_seconds", "The time that the current stage still needs, at its rate so far"),
    "seconds": ("duration_seconds", "The time that the run has taken"),
    "started": ("start_time_seconds", "When the run began, since 1970"),
    "silent_seconds": ("silent_seconds", "The time since a watched camera last gave footage"),
    "backlog": ("backlog_files", "Files of a watched camera that wait to be scored"),
    "likelihood": ("em_log_likelihood", "EM's mean log-likelihood, in nats a mask"),
}


class MetricsPlugin(SchedulerPlugin):
    """A scheduler plugin and Prometheus collector that keeps the latest metrics of each command and output."""

    name = "sbc-board"

    def __init__(self) -> None:
        self._runs: dict[tuple[str, str], dict[str, Any]] = {}
        self.last_shown = -math.inf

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
        if len(self._runs) > _MAX_RUNS:
            del self._runs[next(iter(self._runs))]

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for run in self._runs.values():
            if run["client"] == client and run["outcome"] == "running":
                run.update(outcome="lost", seconds_left=None)

    async def before_close(self) -> None:
        """Let an open page fetch how the runs have ended. A temporary cluster closes as soon as they have."""
        began = time.monotonic()
        while self.last_shown < began and time.monotonic() - self.last_shown < _POLL_SECONDS:
            await asyncio.sleep(0.05)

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


def _format_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _polyline(values: Sequence[float]) -> str:
    """The `points` of an SVG polyline through the values, scaled to a square of side 100."""
    top, extent = max(values), max(values) - min(values) or 1
    return " ".join(f"{100 * i / (len(values) - 1):.1f},{100 * (top - v) / extent:.1f}" for i, v in enumerate(values))


_templates = Environment(
    loader=ChoiceLoader([PackageLoader("dask_sbc.cluster"), PackageLoader("distributed.http")]), autoescape=True
)
_templates.filters.update(clock=format_duration, moment=_format_time, polyline=_polyline)


class _PageHandler(web.RequestHandler):
    def initialize(
        self, scheduler: Scheduler, plugin: MetricsPlugin, template: str, navigation: dict[str, Any]
    ) -> None:
        self._scheduler, self._plugin, self._template, self._navigation = scheduler, plugin, template, navigation

    def get(self) -> None:
        self._plugin.last_shown = time.monotonic()
        state = {"runs": self._plugin.runs, "has_workers": bool(self._scheduler.workers), "now": time.monotonic()}
        self.write(_templates.get_template(self._template).render(**state, **self._navigation))


def dask_setup(scheduler: Scheduler) -> None:
    if MetricsPlugin.name in scheduler.plugins:  # named both in the configuration and on the command line
        return
    plugin = MetricsPlugin()
    scheduler.add_plugin(plugin, name=MetricsPlugin.name)
    REGISTRY.register(plugin)
    if stock := next((app for app in scheduler.http_application.applications if hasattr(app, "app_paths")), None):
        _add_page(scheduler, plugin, stock.prefix.rstrip("/"))


def dask_teardown(scheduler: Scheduler) -> None:
    if MetricsPlugin.name in scheduler.plugins:
        REGISTRY.unregister(cast(MetricsPlugin, scheduler.plugins[MetricsPlugin.name]))
        scheduler.remove_plugin(MetricsPlugin.name)


def _add_page(scheduler: Scheduler, plugin: MetricsPlugin, prefix: str) -> None:
    from distributed.dashboard.scheduler import template_variables  # loads Bokeh, which --no-dashboard avoids

    navigation = template_variables(scheduler)
    navigation["pages"].insert(1, PAGE)  # the stock pages share this list
    shared = {"scheduler": scheduler, "plugin": plugin, "navigation": navigation}
    routes: list[Any] = [
        (re.escape(f"{prefix}/{path}"), _PageHandler, shared | {"template": template})
        for path, template in ((PAGE, "page.html"), (f"{PAGE}/runs", "runs.html"))
    ]
    scheduler.http_application.add_application(web.Application(routes))
