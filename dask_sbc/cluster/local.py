"""The temporary cluster on loopback that calls share when the user has none."""

import logging
import os
import signal
import threading
from asyncio import AbstractEventLoop
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing import resource_tracker
from typing import Any, TypeVar

import dask.config
from dask.system import CPU_COUNT
from distributed import LocalCluster, SpecCluster

from dask_sbc.config import setting
from dask_sbc.process_state import ignoring_warnings, reference_counted

C = TypeVar("C", bound=SpecCluster)
_DASHBOARD_LOGGERS = "asyncio", "tornado.application", "bokeh.util.tornado", "bokeh.server.protocol_handler"
_CONFIGURATION = {
    "distributed.admin.low-level-log-length": 10,  # by default the last 1,000 messages are kept, tasks and all
    "distributed.worker.profile.enabled": False,  # its sys._current_frames() can deadlock Python 3.11.7
    "distributed.admin.tick.interval": "500ms",  # waking every 20 ms costs a few hundredths of a core
    "distributed.admin.system-monitor.gil.enabled": False,
}


@reference_counted
@contextmanager
def local_cluster(workers: int | None) -> Iterator[LocalCluster]:
    """A cluster of `workers` processes, or with None of threads in this process. It closes when its last user leaves.

    Threads are the default because the kernels release the GIL, threads start at once and share one copy of the
    reference, and a script needs no `__main__` guard.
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
    """Close the cluster after the block. What an open dashboard had under way is cancelled, and need not say so."""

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
    with ignoring_warnings("Port .* is already in use"), _shielding_children(workers):
        return LocalCluster(
            n_workers=workers or 1,
            threads_per_worker=1 if workers else CPU_COUNT,
            processes=workers is not None,
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address=setting("dashboard-address"),
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"preload": preloads},
            silence_logs=logging.CRITICAL,  # whatever fails comes back through its task
            **({} if workers is None else for_processes),
        )


@reference_counted
def _configured() -> dask.config.set:
    """Dask's configuration belongs to the process, and clusters of two sizes may overlap."""
    return dask.config.set(_CONFIGURATION)


@reference_counted
@contextmanager
def _restoring_the_environment() -> Iterator[None]:
    """Dask sets its workers' variables in this process, where they would limit the user's later subprocesses."""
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
def _shielding_children(workers: int | None) -> Iterator[None]:
    """Ctrl-C reaches the whole process group. Workers started here inherit a block on it, and we end them."""
    if workers is None or not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # starting it later would lift the block
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
