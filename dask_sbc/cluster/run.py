"""One run of a command on a cluster, and the reporting of its progress."""

import logging
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from dask.utils import format_bytes
from distributed import get_worker, span
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from dask_sbc.cluster.checking import check_workers
from dask_sbc.cluster.connect import connect, is_alone, is_temporary, sharing_a_cluster
from dask_sbc.cluster.metrics import TOPIC, Metrics, format_duration, write_record
from dask_sbc.cluster.tasks import Load, Work, map_items, raise_error
from dask_sbc.errors import SbcError
from dask_sbc.store.folder import Folder

logger = logging.getLogger(__name__)
T = TypeVar("T")
_PROGRESS_TOPIC = "sbc-parts"  # one for all runs, since the scheduler never forgets a topic
_PUBLISH_SECONDS = 1.0
_LOG_SECONDS = 10.0
_LATEST = 10
_PUBLISHES_PER_SECOND = 20
"""Of all runs together. Each message waits for the client's one event loop, which also has to submit the tasks."""
_reporting: set["Run"] = set()


@dataclass(frozen=True)
class ProgressReporter:
    """Called in a running task with the name and size of a finished step. A unit of size is `weight` of progress."""

    weight: float
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __call__(self, step: str, size: float) -> None:
        with suppress(ValueError):  # not on a worker
            get_worker().log_event(_PROGRESS_TOPIC, {"id": self.id, "step": step, "amount": size * self.weight})


class _Reported(dict[str, float]):
    """One reporter's progress by step, so that a step that is repeated after a worker's death counts once."""


_reported_by_id: WeakValueDictionary[str, _Reported] = WeakValueDictionary()


def _receive_progress(event: tuple[float, dict[str, Any]]) -> None:
    _, message = event
    if (reported := _reported_by_id.get(message["id"])) is not None:
        reported[message["step"]] = message["amount"]


class Run:
    """Tracks a run's progress. It is sent to the dashboard, and shown as a bar on a terminal or else as log lines.

    `running` makes it. It has a `client` once it is started, and `stack` ends all that `start` begins.
    `warnings` has those that are not to be repeated, such as in each round of `watch`.
    """

    def __init__(self, metrics: Metrics, stack: ExitStack) -> None:
        self.metrics, self._stack, self.has_started = metrics, stack, False
        self._tracked: dict[ProgressReporter, _Reported] = {}
        self._bytes_that_fit, self._flagged = 0, set[str]()
        self.warnings = set[str]()
        self._note, self._is_alone = "", is_alone()

    def start(self, sees: Sequence[str]) -> None:
        """Join or start a cluster, check that its workers can read the URLs `sees`, and begin to show progress."""
        self.client = self._stack.enter_context(connect())
        self._stack.enter_context(span(f"sbc {self.metrics.command}"))
        label = TextColumn("{task.description}", markup=False)
        columns = label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        console, is_shown = Console(stderr=True, force_jupyter=False), sys.stderr.isatty() and self._is_alone
        self._bar = Progress(*columns, console=console, transient=True, disable=not is_shown)
        self._task = self._bar.add_task(self.metrics.command, total=None)
        if is_shown:
            self._stack.enter_context(self._bar)
        self._stack.enter_context(self._reporting())
        self.has_started = True
        call = self._stack.enter_context(sharing_a_cluster())
        # Of the cameras of one call only the first are checked, since each check asks every worker.
        if not is_temporary(self.client) and (self._is_alone or not call.is_checked):
            self.begin("Checking workers", 1)
            check_workers(self.client, sees)
            call.is_checked = True
            self.advance()

    def begin(self, stage: str, total: float) -> None:
        """Start a stage, which is complete when `advance` has added up to `total`."""
        self.metrics.close_stage()
        self.metrics.stage, self.metrics.done, self.metrics.total, self._note = stage, 0, total, ""
        self._tracked, self.metrics.underway = {}, 0
        self._bar.reset(self._task, total=total, description=stage)

    def advance(self, amount: float = 1, note: str = "") -> None:
        self.metrics.done += amount
        self._note = note
        self._show_progress()

    def map(
        self,
        stage: str,
        work: Work,
        items: Sequence[T],
        on_error: Callable[[T, SbcError], None] = raise_error,
        **options: Any,
    ) -> Iterator[tuple[T, Any]]:
        """Run `map_items` as a stage, in whose progress each item counts once, whether or not it fails."""

        def fail(item: T, error: SbcError) -> None:
            on_error(item, error)
            self.advance()

        self.begin(stage, len(items))
        for outcome in map_items(self.client, work, items, on_error=fail, **options):
            self.advance()
            yield outcome

    def track(self, reporter: ProgressReporter | None) -> None:
        """Count what a running task tells this reporter as progress, until `untrack`."""
        if reporter:
            if not self._tracked:
                self.client.subscribe_topic(_PROGRESS_TOPIC, _receive_progress)
            self._tracked[reporter] = _reported_by_id[reporter.id] = _Reported()

    def untrack(self, reporter: ProgressReporter | None) -> None:
        if reporter:
            self._tracked.pop(reporter, None)

    def _show_progress(self) -> None:
        metrics = self.metrics
        # Copies, because other threads add to both.
        metrics.underway = sum(sum(steps.copy().values()) for steps in self._tracked.copy().values())
        self._bar.update(
            self._task, completed=metrics.done + metrics.underway, description=f"{metrics.stage} {self._note}"
        )

    def fail(self, message: str) -> None:
        """Count and log a failed item."""
        self.metrics.items_failed += 1
        self.metrics.latest_failures = (message, *self.metrics.latest_failures)[:_LATEST]
        logger.error("%s", message)

    def flag(self, name: str, score: float) -> None:
        """Count a flagged item, once."""
        if name in self._flagged:
            return
        self._flagged.add(name)
        self.metrics.items_flagged += 1
        self.metrics.latest_flagged = ((name, score), *self.metrics.latest_flagged)[:_LATEST]

    def require_memory(self, what: str, nbytes: int) -> None:
        """Raise an error about `what` if `nbytes` is more than the memory per thread of the smallest worker."""
        if nbytes <= self._bytes_that_fit:  # so the scheduler is not asked for every item
            return
        workers = self.client.scheduler_info(n_workers=-1)["workers"].values()
        limits = [worker["memory_limit"] // worker["nthreads"] for worker in workers if worker["memory_limit"]]
        if limits and nbytes > min(limits):
            raise SbcError(
                f"{what}: needs {format_bytes(nbytes)} of memory, and the smallest worker has "
                f"{format_bytes(min(limits))} for each thread; give workers more memory or fewer threads"
            )
        self._bytes_that_fit = nbytes

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Publish the metrics from a background thread at a fixed interval, however long or short the tasks are."""
        ended = threading.Event()
        reporter = threading.Thread(target=self._report, args=(ended,), name="sbc-metrics", daemon=True)
        _reporting.add(self)
        reporter.start()
        try:
            yield
        finally:
            _reporting.remove(self)
            ended.set()
            reporter.join(_LOG_SECONDS)  # a scheduler that hangs must not keep the run from ending

    def _report(self, ended: threading.Event) -> None:
        logged = time.monotonic()
        self._publish()
        while not ended.wait(max(_PUBLISH_SECONDS, min(len(_reporting) / _PUBLISHES_PER_SECOND, _LOG_SECONDS))):
            self._show_progress()
            if self._bar.disable and not self.metrics.is_endless and time.monotonic() - logged >= _LOG_SECONDS:
                logged = time.monotonic()
                logger.info("%s", self._log_line())
            self._publish()
        self._publish()

    def _publish(self) -> None:
        message = self.metrics.snapshot() | {"client": self.client.id}
        if self.client.status == "running":
            with suppress(Exception):  # a lost scheduler is reported by the work itself
                self.client.log_event(TOPIC, message)

    def _log_line(self) -> str:
        now = self.metrics.snapshot()
        parts = [
            ("" if self._is_alone else f"{now['output']}: ")
            + f"{now['stage'] or now['command']}: {now['progress']:.0%}",
            self._note,
            *(f"{now[f'items_{kind}']} {kind}" for kind in ("done", "failed", "flagged") if now[f"items_{kind}"]),
            f"{now['frames_per_second']:.0f} frames/s" if now["frames"] else "",
            "" if now["seconds_left"] is None else f"{format_duration(now['seconds_left'])} left",
        ]
        with suppress(Exception):  # a lost scheduler is reported by the work itself
            parts.append("" if Load.of(self.client).threads(self.client) else "waiting for a worker")
        return ", ".join(filter(None, parts))


@contextmanager
def running(
    command: str,
    *,
    output: Folder | None = None,
    table: Folder | None = None,
    settings: Mapping[str, Any] | None = None,
    sees: Sequence[str] | None = (),
    skipped: int = 0,
) -> Iterator[Run]:
    """Join or start a cluster, and report on the work in the block. For work on sources, use `run_job`.

    The run's record goes with its `settings` into the store `output`, or beside the file `table`. It is written before
    the block too, so that a killed run leaves one that says "running". `skipped` items are up to date already.

    The workers of a cluster that was already running are checked for the same version, and for access to the URLs in
    `sees`. If that is None, the block calls `Run.start` itself, or else has had "nothing to do".
    """
    metrics = Metrics(command, str(output or table or ""), items_skipped=skipped)
    # The record is written before the cluster is closed, which waits for running tasks.
    with sharing_a_cluster(), ExitStack() as stack, metrics.setting_outcome():
        write_record(metrics, output, table, settings or {})
        stack.callback(write_record, metrics, output, table, settings or {})
        run = Run(metrics, stack)
        if sees is not None:
            run.start(sees)
        yield run
        if not (run.has_started or metrics.events_delivered or metrics.events_undelivered):
            metrics.outcome = "nothing to do"


def record_idle_run(command: str, output: Folder, settings: Mapping[str, Any] | None, skipped: int) -> None:
    """Leave the record of a run that found nothing to do, and so needed no cluster."""
    with running(command, output=output, settings=settings, sees=None, skipped=skipped):
        pass
