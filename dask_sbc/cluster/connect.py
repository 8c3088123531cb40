"""Choosing the cluster that a call uses: the user's, that of the task it runs in, a named one, or a local one."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from weakref import WeakSet

import dask.config
from distributed import Client, get_worker

from dask_sbc.blas import one_blas_thread
from dask_sbc.cluster.allocator import keep_freed_arrays
from dask_sbc.cluster.jobs import freeing_the_task_slot
from dask_sbc.cluster.local import local_cluster
from dask_sbc.config import check_settings, setting
from dask_sbc.errors import blaming
from dask_sbc.process_state import keeping_caches

logger = logging.getLogger(__name__)


class _Call(threading.local):
    """The state of the call that this thread is in. A context variable would be inherited by the cluster's tasks."""

    choice: tuple[str | None, int | None] | None = None
    stack: ExitStack | None = None
    client: Client | None = None


_call = _Call()
_ours: WeakSet[Client] = WeakSet()


@contextmanager
def cluster_choice(scheduler: str | None, workers: int | None) -> Iterator[None]:
    """Apply a command's --scheduler and --workers to `connect`. Nothing starts until there is work for it."""
    if setting("tune-allocator") is not False:  # the command line's process is our own
        keep_freed_arrays()
    with _noting("choice", (scheduler, workers) if scheduler or workers else None):
        yield


@contextmanager
def sharing_a_cluster() -> Iterator[ExitStack]:
    """Keep the client that `connect` opens inside this block, and the caches, until the outermost such block ends."""
    if _call.stack is not None:
        yield _call.stack
        return
    check_settings()
    with keeping_caches(), ExitStack() as stack, _noting("stack", stack):
        yield stack


@contextmanager
def connect() -> Iterator[Client]:
    """Yield a client, and close whatever had to be started for it.

    A client that is opened here serves this thread alone. It never becomes Dask's default or current client, which
    other threads would pick up and then lose.
    """
    with sharing_a_cluster() as stack:
        stack.enter_context(freeing_the_task_slot())
        if (client := current_client()) is None:
            client = _open_client(stack)
            stack.enter_context(_noting("client", client))
            if client.dashboard_link:
                logger.info("Dashboard: %s", client.dashboard_link)
        yield client


def is_ours(client: Client) -> bool:
    """Whether `connect` started this client's cluster."""
    return client in _ours


def current_client() -> Client | None:
    """The client that `connect` has opened in this thread, or else the user's, if there is one."""
    with suppress(ValueError):
        return _call.client or Client.current()
    return None


def _open_client(stack: ExitStack) -> Client:
    try:
        worker = get_worker()
    except ValueError:  # not in a task
        pass
    else:  # under this name a client shows the worker's certificate
        return stack.enter_context(
            Client(worker.scheduler.address, security=worker.security, name="worker", set_as_default=False)
        )
    scheduler, workers = _call.choice or (dask.config.get("scheduler-address", None), setting("workers"))
    if scheduler:
        with blaming(scheduler, "reach the scheduler", OSError, ValueError, RuntimeError, TypeError):
            return stack.enter_context(Client(scheduler, set_as_default=False))
    stack.enter_context(one_blas_thread())
    client: Client = stack.enter_context(Client(stack.enter_context(local_cluster(workers)), set_as_default=False))
    _ours.add(client)
    return client


@contextmanager
def _noting(field: str, value: Any) -> Iterator[None]:
    """Set a field of this thread's call for the duration of the block."""
    before = getattr(_call, field)
    setattr(_call, field, value)
    try:
        yield
    finally:
        setattr(_call, field, before)
