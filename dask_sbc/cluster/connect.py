"""The cluster that a run uses: the current one, a named one, or a local one on loopback."""

import logging
import signal
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from multiprocessing import resource_tracker
from weakref import WeakSet

import dask.config
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster
from threadpoolctl import threadpool_limits

from dask_sbc.config import setting
from dask_sbc.errors import blaming

logger = logging.getLogger(__name__)
_shared: ContextVar[ExitStack | None] = ContextVar("shared", default=None)
_ours: WeakSet[Client] = WeakSet()
_LOCAL_CONFIGURATION = {
    "distributed.admin.low-level-log-length": 10,  # by default the last 1,000 messages are kept, tasks and all
    "distributed.worker.profile.enabled": False,  # its sys._current_frames() can deadlock Python 3.11.7
    "distributed.admin.tick.interval": "500ms",  # waking every 20 ms costs a few hundredths of a core
    "distributed.admin.system-monitor.gil.enabled": False,
}


@contextmanager
def cluster_choice(scheduler: str | None, workers: int | None) -> Iterator[None]:
    """Say which cluster `connect` is to join or start. Nothing starts until there is work for it."""
    choice = {"scheduler-address": scheduler, "sbc.workers": workers} if scheduler or workers else {}
    with dask.config.set(choice):
        yield


@contextmanager
def sharing_a_cluster() -> Iterator[ExitStack]:
    """Keep a cluster that `connect` starts inside this block until the outermost such block ends."""
    if (outer := _shared.get()) is not None:
        yield outer
        return
    with ExitStack() as stack:
        stack.callback(_shared.reset, _shared.set(stack))
        yield stack


@contextmanager
def connect() -> Iterator[Client]:
    """Yield a client, and close whatever had to be started for it.

    A local cluster is `sbc.workers` processes, or by default threads of this process: the kernels release the GIL,
    threads start at once and share one copy of the reference, and a script needs no `__main__` guard.
    """
    if (current := current_client()) is not None:
        yield current
        return
    with sharing_a_cluster() as stack:
        if scheduler := dask.config.get("scheduler-address", None):
            with blaming(scheduler, "reach the scheduler", OSError, ValueError, RuntimeError, TypeError):
                client = stack.enter_context(Client(scheduler))
        else:
            client = stack.enter_context(Client(_start_local(stack, setting("workers"))))
            _ours.add(client)
        if client.dashboard_link:
            logger.info("Dashboard: %s", client.dashboard_link)
        yield client


def is_ours(client: Client) -> bool:
    """Whether `connect` started this client's cluster."""
    return client in _ours


def current_client() -> Client | None:
    try:
        client: Client = Client.current()
    except ValueError:
        return None
    return client


def _start_local(stack: ExitStack, workers: int | None) -> LocalCluster:
    stack.enter_context(dask.config.set(_LOCAL_CONFIGURATION))
    stack.enter_context(threadpool_limits(1))
    logging.getLogger("asyncio").addFilter(_is_no_stray_timeout)
    preloads = [*dask.config.get("distributed.scheduler.preload"), "dask_sbc.cluster.dashboard"]
    with warnings.catch_warnings(), _shielding_children(workers):
        warnings.filterwarnings("ignore", "Port .* is already in use")  # another is taken, and its address is shown
        cluster = LocalCluster(
            n_workers=workers or 1,
            threads_per_worker=1 if workers else CPU_COUNT,
            processes=workers is not None,
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address=setting("dashboard-address"),
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"preload": preloads},
            silence_logs=logging.CRITICAL,  # whatever fails comes back through its task
        )
    entered: LocalCluster = stack.enter_context(cluster)
    return entered


def _is_no_stray_timeout(record: logging.LogRecord) -> bool:
    """A closing cluster may drop a Tornado timer that has just fired. Asyncio reports that whenever it is collected."""
    error = record.exc_info[1] if record.exc_info else None
    return not (isinstance(error, TimeoutError) and error.args == ("Timeout",) and "never retrieved" in str(record.msg))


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
