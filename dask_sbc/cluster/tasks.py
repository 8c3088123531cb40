"""Submitting tasks to the cluster, a bounded number at a time, and isolating the items that crash a worker."""

import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, ClassVar, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef
from distributed import Client, Future, KilledWorker, as_completed, rejoin, secede
from distributed.comm import CommClosedError

import dask_sbc
from dask_sbc.config import setting
from dask_sbc.engine.executor import Call
from dask_sbc.errors import SbcError
from dask_sbc.process_state import keep_freed_arrays

T = TypeVar("T")
_BATCHES_PER_THREAD = 2
_RECOUNT_SECONDS = 2.0


class _Interruption(threading.local):
    """Only the main thread gets signals. In another, waiting for tasks ends once its `event` is set."""

    event: threading.Event | None = None

    def check(self) -> None:
        if self.event and self.event.is_set():
            raise KeyboardInterrupt


interruption = _Interruption()


class VersionedTask:
    """A function to run on a worker, after checking that the worker has the client's version of this package.

    The `last` arguments are bound here to hide them from Dask, which would search them for futures and rebuild every
    tuple in them.
    """

    def __init__(self, function: Callable[..., Any], *last: Any) -> None:
        self._function, self._last, self._version = function, last, dask_sbc.__version__

    def __call__(self, *first: Any) -> Any:
        if self._version != dask_sbc.__version__:  # its results might differ silently
            raise SbcError(
                f"a worker on {socket.gethostname()} has dask_sbc {dask_sbc.__version__}, and this is {self._version}: "
                "install the same there, and run the command again"
            )
        if setting("tune-allocator"):
            keep_freed_arrays()
        return self._function(*first, *self._last)


class WorkerCrash(SbcError):
    """A task that killed its workers, or ran them out of memory."""


def submit(client: Client, call: Call) -> Future:
    """Send a call and all its inputs to the scheduler as one graph. Its tasks are `sbc-<name>` on the dashboard.

    Tasks are idempotent, so one that raises is retried once.
    """
    tasks: dict[Call, Task] = {}

    def add(call: Call | list[Call]) -> TaskRef | List:
        if isinstance(call, list):
            return List(*map(add, call))
        if call not in tasks:
            # The scheduler keeps a record of each group of tasks for good, and a plain string is a group of its own.
            key = f"sbc-{call.name}-{client.id[-12:]}", uuid.uuid4().hex
            tasks[call] = Task(key, VersionedTask(call.function, *call.arguments), *map(add, call.inputs))
        return tasks[call].ref()

    add(call)
    # Dask would hash a plain dict, arguments and all.
    graph = HighLevelGraph({"sbc": {task.key: task for task in tasks.values()}}, {"sbc": set()})
    with _scheduler_errors(client):
        future: Future = client.get(graph, tasks[call].key, sync=False, retries=1, fifo_timeout="100 ms")
    return future


@contextmanager
def freeing_the_task_slot() -> Iterator[None]:
    """Inside a Dask task, let the worker run other tasks meanwhile: the tasks that it waits for may need its thread."""
    with ExitStack() as stack:
        with suppress(ValueError, AttributeError, KeyError):  # no task, not a thread of Dask's pool, or already freed
            secede()
            stack.callback(rejoin)
        yield


def result_of(future: Future) -> Any:
    """Wait for a task's result. A dead worker or a lack of memory is raised as `WorkerCrash`."""
    try:
        with freeing_the_task_slot(), _scheduler_errors(future.client):
            return future.result()
    except KilledWorker as error:
        raise WorkerCrash("it killed its worker each time; a decoder crashed or memory ran out") from error
    except MemoryError as error:
        raise WorkerCrash("it ran its worker out of memory") from error


class Work(NamedTuple):
    """What `map_items` runs. `call` gives the call for one batch of items.

    Its result is a list with an outcome for each item, or with `lone` the outcome of the batch's only item.
    """

    call: Callable[[list[Any]], Call]
    lone: bool = False


def each(name: str, function: Callable[..., Any], *arguments: Any) -> Work:
    """One task for each batch, which calls `function(item, *arguments)` on its items in turn."""
    return Work(lambda batch: Call(name, _call_on_each, batch, function, arguments))


def graph_of(call: Callable[[Any], Call]) -> Work:
    """One call for each item, with any inputs."""
    return Work(lambda batch: call(*batch), lone=True)


def _call_on_each(batch: list[Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Any]:
    return [function(item, *arguments) for item in batch]


def one_by_one(items: Iterable[T]) -> Iterator[list[T]]:
    return ([item] for item in items)


def raise_error(_: object, error: SbcError) -> None:
    raise error


def map_items(
    client: Client,
    work: Work,
    items: Iterable[T],
    *,
    batches: Callable[[Iterable[T]], Iterable[list[T]]] = one_by_one,
    blame: Callable[[T], object] | None = None,
    on_error: Callable[[T, SbcError], None] = raise_error,
    wanted: Callable[[T], bool] = lambda item: True,
) -> Iterator[tuple[T, Any]]:
    """Run `work` on the cluster, and yield each item with its result as they finish.

    `items` is drawn only as there is room. A task fails one item by *returning* an SbcError as its outcome; an error
    that it raises ends the run. The items of a batch that kills its worker may only have shared it with the culprit,
    so they are run again one at a time, before any new batch.

    Parameters
    ----------
    batches
        Groups the items into the lists that are submitted together. By default each is alone.
    blame
        What to name in the message when an item crashes its worker.
    on_error
        Called with each item that fails, and its error. By default the error is raised.
    wanted
        Items for which this has become false are neither retried nor yielded.
    """
    remaining = iter(batches(items))
    suspects: list[T] = []

    def outcomes() -> Iterator[tuple[T, Any]]:
        while True:
            for batch, future in _run_bounded(client, lambda: None if suspects else next(remaining, None), work.call):
                try:
                    yield from results(batch, future)
                except WorkerCrash:
                    suspects.extend(batch)
            if not suspects:
                return
            for item in filter(wanted, suspects):
                try:
                    yield from results([item], submit(client, work.call([item])))
                except WorkerCrash as crash:
                    yield item, WorkerCrash(f"{blame(item)}: {crash}") if blame else crash
            suspects.clear()

    def results(batch: list[T], future: Future) -> Iterable[tuple[T, Any]]:
        return zip(batch, [result_of(future)] if work.lone else result_of(future), strict=True)

    for item, outcome in outcomes():
        if not wanted(item):
            continue
        if isinstance(outcome, SbcError):
            on_error(item, outcome)
        else:
            yield item, outcome


class Load:
    """The batches that one client has in flight. Its capacity is shared evenly among the threads that submit them."""

    _of_client: ClassVar[WeakKeyDictionary[Client, "Load"]] = WeakKeyDictionary()

    def __init__(self) -> None:
        self.running: dict[tuple[int, int], Sized] = {}  # by the thread, and a number for each of its calls
        self._threads, self._counted = 0, -_RECOUNT_SECONDS

    @classmethod
    def of(cls, client: Client) -> "Load":
        return cls._of_client.setdefault(client, cls())

    @property
    def submitters(self) -> int:
        return len({thread for thread, _ in self.running.copy()})

    def threads(self, client: Client) -> int:
        """The workers' threads, counted at most a few seconds ago."""
        if time.monotonic() - self._counted >= _RECOUNT_SECONDS:
            self._counted = time.monotonic()
            with _scheduler_errors(client):
                self._threads = sum(client.nthreads().values())
        return self._threads

    def capacity(self, client: Client) -> int:
        return _BATCHES_PER_THREAD * max(1, self.threads(client))

    def has_room(self, client: Client) -> bool:
        return sum(map(len, self.running.copy().values())) < self.capacity(client)


def _run_bounded(client: Client, draw: Callable[[], T | None], call: Callable[[T], Call]) -> Iterator[tuple[T, Future]]:
    """Keep a few batches running for each thread until `draw` gives None, and yield each with its finished future."""
    running: dict[Future, T] = {}
    finished = as_completed(loop=client.loop, raise_errors=False)
    load = Load.of(client)
    load.running[key := (threading.get_ident(), id(running))] = running
    try:
        while True:
            with _scheduler_errors(client):
                share = max(_BATCHES_PER_THREAD, load.capacity(client) // load.submitters)
                while len(running) < share and (batch := draw()) is not None:
                    future = submit(client, call(batch))
                    running[future] = batch
                    finished.add(future)
            if not running:
                return
            with finished.thread_condition:  # `next` would wait in the same way, but for ever
                while not finished.has_ready():
                    interruption.check()
                    finished.thread_condition.wait(0.5)
            future = next(finished)
            yield running.pop(future), future
    finally:
        del load.running[key]
        for future in running:
            future.release()


@contextmanager
def _scheduler_errors(client: Client) -> Iterator[None]:
    """Turn the various errors that Dask raises when the scheduler is lost into one SbcError."""
    try:
        yield
    except SbcError:
        raise
    except Exception as error:
        if client.status == "running" and not isinstance(error, CancelledError | CommClosedError):
            raise
        raise SbcError("the scheduler was lost or cancelled the work; run the command again to resume") from error
