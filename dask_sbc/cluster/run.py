"""One run of a command: its cluster, its progress and its metrics."""

import logging
import sys
import threading
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from distributed import Client, span
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from dask_sbc.cluster.connect import connect, is_ours, sharing_a_cluster
from dask_sbc.cluster.metrics import TOPIC, Metrics, clock
from dask_sbc.cluster.parts import PartReporter, Parts, listen_for_parts
from dask_sbc.cluster.record import concluding, record_beside, record_in, recording, write_record
from dask_sbc.cluster.workers import check_workers, require_memory
from dask_sbc.store.folder import Folder

logger = logging.getLogger(__name__)
_PUBLISH_SECONDS = 1.0
_LOG_SECONDS = 10.0
_LATEST = 10


class Run:
    """Tracks a run's progress. It is sent to the dashboard, and shown as a bar on a terminal or else as log lines."""

    def __init__(self, metrics: Metrics, client: Client, bar: Progress) -> None:
        self.client, self.metrics, self._bar = client, metrics, bar
        self._jobs: dict[Hashable, Parts] = {}
        self._task, self._note = bar.add_task(metrics.command, total=None), ""

    def begin(self, stage: str, total: float) -> None:
        self.metrics.close_stage()
        self.metrics.stage, self.metrics.done, self.metrics.total, self._note = stage, 0, total, ""
        self._jobs, self.metrics.underway = {}, 0
        self._bar.reset(self._task, total=total, description=stage)

    def advance(self, amount: float = 1, note: str = "") -> None:
        self.metrics.done += amount
        self._note = note
        self._show_progress()

    def open_job(self, job: Hashable, weight: float) -> PartReporter:
        """Count the parts that a job's tasks report as progress, until `close_job`. Then `advance` by all of it."""
        if not self._jobs:
            listen_for_parts(self.client)
        self._jobs[job] = Parts(weight)
        return self._jobs[job].reporter

    def track(self, reporter: PartReporter | None) -> None:
        """Count what a running task tells this reporter as progress, until `untrack`."""
        if reporter:
            if not self._jobs:
                listen_for_parts(self.client)
            self._jobs[reporter] = Parts(reporter.weight, reporter)

    def untrack(self, reporter: PartReporter | None) -> None:
        self._jobs.pop(reporter, None)

    def close_job(self, job: Hashable) -> None:
        self._jobs.pop(job, None)

    def _show_progress(self) -> None:
        metrics = self.metrics
        # Copies, because other threads add to both.
        metrics.underway = sum(sum(parts.amounts.copy().values()) for parts in self._jobs.copy().values())
        self._bar.update(
            self._task, completed=metrics.done + metrics.underway, description=f"{metrics.stage} {self._note}"
        )

    def fail(self, message: str) -> None:
        self.metrics.items_failed += 1
        self.metrics.latest_failures = (message, *self.metrics.latest_failures)[:_LATEST]
        logger.error("%s", message)

    def flag(self, name: str, score: float) -> None:
        self.metrics.items_flagged += 1
        self.metrics.latest_flagged = ((name, score), *self.metrics.latest_flagged)[:_LATEST]

    def require_memory(self, what: str, nbytes: int) -> None:
        """Refuse a task that needs more than a thread's share of the smallest worker. This asks the scheduler."""
        require_memory(self.client, what, nbytes)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Publish the metrics from a background thread at a fixed interval, however long or short the tasks are."""
        ended = threading.Event()
        reporter = threading.Thread(target=self._report, args=(ended,), name="sbc-metrics", daemon=True)
        reporter.start()
        try:
            with concluding(self.metrics):
                yield
        finally:
            ended.set()
            reporter.join(_LOG_SECONDS)  # a scheduler that hangs must not keep the run from ending

    def _report(self, ended: threading.Event) -> None:
        logged = time.monotonic()
        self._publish()
        while not ended.wait(_PUBLISH_SECONDS):
            self._show_progress()
            if self._bar.disable and time.monotonic() - logged >= _LOG_SECONDS:
                logged = time.monotonic()
                logger.info("%s", self._line())
            self._publish()
        self._publish()

    def _publish(self) -> None:
        message = self.metrics.snapshot() | {"client": self.client.id}
        if self.client.status == "running":
            with suppress(Exception):  # a lost scheduler is reported by the work itself
                self.client.log_event(TOPIC, message)

    def _line(self) -> str:
        now = self.metrics.snapshot()
        parts = [
            f"{now['stage'] or now['command']}: {now['progress']:.0%}",
            self._note,
            *(f"{now[f'items_{kind}']} {kind}" for kind in ("done", "failed", "flagged") if now[f"items_{kind}"]),
            f"{now['frames_per_second']:.0f} frames/s" if now["frames"] else "",
            "" if now["seconds_left"] is None else f"{clock(now['seconds_left'])} left",
        ]
        with suppress(Exception):  # a lost scheduler is reported by the work itself
            parts.append("" if self.client.nthreads() else "waiting for a worker")
        return ", ".join(filter(None, parts))


@contextmanager
def running(
    command: str,
    *,
    output: Folder | None = None,
    table: Folder | None = None,
    settings: Mapping[str, Any] | None = None,
    sees: Sequence[str] = (),
) -> Iterator[Run]:
    """Join or start a cluster, and report on the work that is done in the block.

    The run's record goes with its `settings` into the store `output`, or beside the file `table`. Workers that we
    did not start must have our version and see the URLs in `sees`; of many, the first ones and a sample are tried.
    """
    metrics = Metrics(command, str(output or table or ""))
    record = record_in(output, metrics) if output else record_beside(table) if table else None
    # The record is written before the cluster is closed, which waits for running tasks.
    with sharing_a_cluster(), recording(metrics, record, settings), on_cluster(metrics, sees) as run:
        yield run


@contextmanager
def on_cluster(metrics: Metrics, sees: Sequence[str]) -> Iterator[Run]:
    """Join or start a cluster, check its workers, and show the progress of the block."""
    with ExitStack() as stack:
        client = stack.enter_context(connect())
        stack.enter_context(span(f"sbc {metrics.command}"))
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
        )
        console = Console(stderr=True, force_jupyter=False)
        bar = Progress(*columns, console=console, transient=True, disable=not sys.stderr.isatty())
        run = Run(metrics, client, bar if bar.disable else stack.enter_context(bar))
        stack.enter_context(run.reporting())
        if not is_ours(client):
            run.begin("Checking workers", 1)
            check_workers(client, sees)
            run.advance()
        yield run


def record_idle_run(command: str, output: Folder, settings: Mapping[str, Any] | None, skipped: int) -> None:
    """Leave the record of a run that found nothing to do, and so needed no cluster."""
    metrics = Metrics(command, str(output), outcome="nothing to do", items_skipped=skipped)
    write_record(metrics, record_in(output, metrics), settings)
