"""The scheduler's preload, which adds a dashboard page and Prometheus metrics.

Use it as `dask scheduler --preload dask_sbc.cluster.dashboard`. The page is plain HTML, so it costs the scheduler
nothing while nobody looks at it.
"""

import re
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, cast

from distributed import Scheduler
from jinja2 import ChoiceLoader, Environment, PackageLoader
from prometheus_client import REGISTRY
from tornado import web

from dask_sbc.cluster.metrics import clock
from dask_sbc.cluster.plugin import MetricsPlugin

PAGE = "composition"


def _moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _polyline(values: Sequence[float]) -> str:
    """The `points` of an SVG polyline through the values, scaled to a square of side 100."""
    top, extent = max(values), max(values) - min(values) or 1
    return " ".join(f"{100 * i / (len(values) - 1):.1f},{100 * (top - v) / extent:.1f}" for i, v in enumerate(values))


_templates = Environment(
    loader=ChoiceLoader([PackageLoader("dask_sbc.cluster"), PackageLoader("distributed.http")]), autoescape=True
)
_templates.filters.update(clock=clock, moment=_moment, polyline=_polyline)


class _Page(web.RequestHandler):
    def initialize(
        self, scheduler: Scheduler, plugin: MetricsPlugin, template: str, navigation: dict[str, Any]
    ) -> None:
        self._scheduler, self._plugin, self._template, self._navigation = scheduler, plugin, template, navigation

    def get(self) -> None:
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
    navigation["pages"].insert(1, PAGE)  # the stock pages share this very list
    shared = {"scheduler": scheduler, "plugin": plugin, "navigation": navigation}
    routes: list[Any] = [
        (re.escape(f"{prefix}/{path}"), _Page, shared | {"template": template})
        for path, template in ((PAGE, "page.html"), (f"{PAGE}/runs", "runs.html"))
    ]
    scheduler.http_application.add_application(web.Application(routes))
