"""Choosing a cluster (the user's, the current task's, a named one or a temporary one), and sharing it."""

import logging
import os
import signal
import sys
import threading
from asyncio import AbstractEventLoop
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from multiprocessing import resource_tracker
from typing import Any, TypeVar
from weakref import WeakSet

import dask.config
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster, SpecCluster, get_worker
from distributed.system import MEMORY_LIMIT

from dask_sbc.cluster.tasks import Load, freeing_the_task_slot, interruption
from dask_sbc.config import check_settings, setting
from dask_sbc.errors import blaming
from dask_sbc.media.source import Source, file_bytes
from dask_sbc.process_state import (
    ignoring_warnings,
    keep_freed_arrays,
    keeping_caches,
    one_blas_thread,
    reference_counted,
)

logger = logging.getLogger(__name__)
C = TypeVar("C", bound=SpecCluster)
T = TypeVar("T")
R = TypeVar("R")
_MOST_JOBS, _MOST_IDLE_JOBS = 256, 3
"""A job is idle while it submits nothing. Hundreds of those would only fight for the interpreter's lock."""
_MUCH_VIDEO_BYTES, _WORKER_BYTES = 50 * 10**6, 2 * 2**30
_DASHBOARD_LOGGERS = "asyncio", "tornado.application", "bokeh.util.tornado", "bokeh.server.protocol_handler"
_CONFIGURATION = {
    "distributed.admin.low-level-log-length": 10,  # by default the last 1,000 messages are kept, tasks and all
    "distributed.worker.profile.enabled": False,  # its sys._current_frames() can deadlock Python 3.11.7
    "distributed.admin.tick.interval": "500ms",  # waking every 20 ms costs a few hundredths of a core
    "distributed.admin.system-monitor.gil.enabled": False,
}


@dataclass
class _Call:
    """What the threads of one call share. The first that needs the `client` opens it, and `stack` closes it.

    Only a command has a `choice`. `workers` is the number of processes to start if nobody has named one.
    """

    stack: ExitStack
    choice: tuple[str | None, int | None] | None
    workers: int | None = None
    client: Client | None = None
    is_checked: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)

    def in_thread(self, stop: threading.Event | None, job: Callable[..., R], *arguments: Any) -> R:
        """Run a job in a further thread of this call, until `stop` is set."""
        with _setting_state("call", self):
            interruption.event = stop
            return job(*arguments)


class _ThreadState(threading.local):
    """The state of the call that this thread is in. A context variable would be inherited by the cluster's tasks."""

    choice: tuple[str | None, int | None] | None = None
    call: _Call | None = None


_state = _ThreadState()
_local_clients: WeakSet[Client] = WeakSet()


@contextmanager
def cluster_choice(scheduler: str | None, workers: int | None) -> Iterator[None]:
    """Apply a command's --scheduler and --workers to `connect`. Nothing starts until there is work for it."""
    if setting("tune-allocator") is not False:  # the command line's process is our own
        keep_freed_arrays()
    with _setting_state("choice", (scheduler, workers)):
        yield


def expect_work(sources: Iterable[Source]) -> None:
    """`prefer_processes` if there is much video."""
    if sum(file_bytes(source.revision) for source in sources if source.kind == "video") >= _MUCH_VIDEO_BYTES:
        prefer_processes(CPU_COUNT)


def prefer_processes(most: int) -> None:
    """Let a command start up to so many processes, since threads often wait for the interpreter's lock.

    A Python call keeps its threads, because processes would run a script that has no `__main__` guard again.
    """
    if (call := _state.call) and call.choice:
        call.workers = count if (count := min(most, CPU_COUNT, MEMORY_LIMIT // _WORKER_BYTES)) > 1 else None


@contextmanager
def sharing_a_cluster() -> Iterator[_Call]:
    """Keep the client that `connect` opens inside this block, and the caches, until the outermost such block ends."""
    if _state.call is not None:
        yield _state.call
        return
    check_settings()
    with keeping_caches(), ExitStack() as stack, _setting_state("call", call := _Call(stack, _state.choice)):
        yield call


@contextmanager
def connect() -> Iterator[Client]:
    """Yield a client, and close whatever had to be started for it.

    A client that is opened here serves this call alone. It never becomes Dask's default or current client, which
    other threads would pick up and then lose.
    """
    with sharing_a_cluster() as call:
        with call.lock:
            if is_alone():
                call.stack.enter_context(freeing_the_task_slot())
            if (client := current_client()) is None:
                client = _open_client(call)
                if client.dashboard_link:
                    logger.info("Dashboard: %s", client.dashboard_link)
            call.client = client
        yield client


def is_alone() -> bool:
    """Whether this thread is not one of `in_threads`."""
    return interruption.event is None


def in_threads(
    job: Callable[[T], R], items: Sequence[T], later: Callable[[], Sequence[T]] | None = None
) -> Iterator[tuple[T, Future[R]]]:
    """Run a job for each item in a thread of its own, all on one cluster, and yield each as it ends.

    As many run at a time as keep the cluster busy. If the caller stops early, they are interrupted.
    Endless jobs must all run at once. They come with `later`, which is asked for further items about once a second.
    """
    running, waiting, stop = dict[Future[R], T](), list(reversed(items)), threading.Event()

    with sharing_a_cluster() as call, ThreadPoolExecutor(sys.maxsize if later else _MOST_JOBS, "sbc-job") as pool:
        with suppress(ValueError):  # only a task's own thread knows its worker
            get_worker()
            call.stack.enter_context(connect())

        def has_room() -> bool:
            if (client := current_client()) is None:
                return len(running) < _MOST_IDLE_JOBS
            load = Load.of(client)
            return len(running) < min(_MOST_JOBS, load.submitters + _MOST_IDLE_JOBS) and load.has_room(client)

        try:
            while waiting or running:
                while waiting and (later or not running or has_room()):
                    running[pool.submit(copy_context().run, call.in_thread, stop, job, waiting[-1])] = waiting[-1]
                    waiting.pop()
                for future in wait(running, 0.02 if waiting else 1.0, FIRST_COMPLETED).done:
                    yield running.pop(future), future
                waiting += later() if later and running else ()
        finally:
            stop.set()


def is_temporary(client: Client) -> bool:
    """Whether this client's cluster is a temporary one that `connect` started."""
    return client in _local_clients


def current_client() -> Client | None:
    """The client that `connect` has opened in this thread, or else the user's, if there is one."""
    with suppress(ValueError):
        return (_state.call and _state.call.client) or Client.current()
    return None


def _open_client(call: _Call) -> Client:
    stack = call.stack
    try:
        worker = get_worker()
    except ValueError:  # not in a task
        pass
    else:  # a client with this name presents the worker's TLS certificate
        return stack.enter_context(
            Client(worker.scheduler.address, security=worker.security, name="worker", set_as_default=False)
        )
    scheduler, workers = call.choice or (None, None)
    if not (scheduler or workers):
        scheduler, workers = dask.config.get("scheduler-address", None), setting("workers") or call.workers
    if scheduler:
        with blaming(scheduler, "reach the scheduler", OSError, ValueError, RuntimeError, TypeError):
            return stack.enter_context(Client(scheduler, set_as_default=False))
    stack.enter_context(one_blas_thread())
    client: Client = stack.enter_context(Client(stack.enter_context(local_cluster(workers)), set_as_default=False))
    _local_clients.add(client)
    return client


@contextmanager
def _setting_state(name: str, value: Any) -> Iterator[None]:
    """Set a field of this thread's state for the duration of the block."""
    before = getattr(_state, name)
    setattr(_state, name, value)
    try:
        yield
    finally:
        setattr(_state, name, before)


@reference_counted
@contextmanager
def local_cluster(workers: int | None) -> Iterator[LocalCluster]:
    """A cluster of `workers` processes, or with None of threads in this process. It closes when its last user leaves.

    Threads start at once, and share one copy of the reference.
    """
    with ExitStack() as stack:
        stack.enter_context(_configured())
        if workers is not None:
            stack.enter_context(_restoring_the_environment())
        cluster: Any = stack.enter_context(closing_quietly(_start(workers)))
        cluster.loop.asyncio_loop.set_exception_handler(_report_all_but_stray_timeouts)
        yield cluster


@contextmanager
def closing_quietly(cluster: C) -> Iterator[C]:
    """Close the cluster after the block. Suppress the errors that an open dashboard logs as it is cancelled."""

    async def loop_thread() -> int:
        return threading.get_ident()

    with ExitStack() as filters, cluster:
        thread = cluster.sync(loop_thread)

        def is_from_elsewhere(record: logging.LogRecord) -> bool:
            return bool(record.thread != thread)

        try:
            yield cluster
        finally:
            for logger in map(logging.getLogger, _DASHBOARD_LOGGERS):
                logger.addFilter(is_from_elsewhere)
                filters.callback(logger.removeFilter, is_from_elsewhere)


def _start(workers: int | None) -> LocalCluster:
    preloads = [*dask.config.get("distributed.scheduler.preload"), "dask_sbc.cluster.dashboard"]
    # A nanny does not merge this section with the configured one, but replaces it.
    settings = dask.config.merge(dask.config.get("sbc", {}), {"tune-allocator": setting("tune-allocator") is not False})
    for_processes: dict[str, Any] = {"config": {"sbc": settings}}
    # If the dashboard's port is busy another is taken, and its address is shown.
    with ignoring_warnings("Port .* is already in use"), _blocking_sigint(workers):
        return LocalCluster(
            n_workers=workers or 1,
            threads_per_worker=1 if workers else CPU_COUNT,
            processes=workers is not None,
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address=setting("dashboard-address"),
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"preload": preloads},
            silence_logs=logging.CRITICAL,  # errors reach the client through their tasks
            **({} if workers is None else for_processes),
        )


@reference_counted
def _configured() -> dask.config.set:
    """Apply `_CONFIGURATION` once for all overlapping clusters, since Dask's configuration is process-wide."""
    return dask.config.set(_CONFIGURATION)


@reference_counted
@contextmanager
def _restoring_the_environment() -> Iterator[None]:
    """Undo the variables that Dask sets for its workers, which would limit the user's later subprocesses."""
    names = [*dask.config.get("distributed.nanny.pre-spawn-environ"), "PYTHONHASHSEED"]
    before = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _report_all_but_stray_timeouts(loop: AbstractEventLoop, context: dict[str, Any]) -> None:
    """A closing cluster may drop a Tornado timer that has just fired. Asyncio reports that whenever it is collected."""
    error = context.get("exception")
    if not (isinstance(error, TimeoutError) and error.args == ("Timeout",) and "never retrieved" in context["message"]):
        loop.default_exception_handler(context)


@contextmanager
def _blocking_sigint(workers: int | None) -> Iterator[None]:
    """Start workers with SIGINT blocked: Ctrl-C reaches the whole process group, and the client stops them itself."""
    if workers is None or not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # starting it later would lift the block
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
