"""Feeding the cluster a bounded number of jobs at a time, so that nothing grows with the size of a run."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

from distributed import Client, Future, KilledWorker, as_completed, rejoin, secede
from distributed.comm import CommClosedError

from dask_sbc.cluster.task import Task
from dask_sbc.errors import SbcError

T = TypeVar("T")
_JOBS_PER_THREAD = 2
_RECOUNT_SECONDS = 2.0


class Crash(SbcError):
    """A job that killed its workers, or ran them out of memory."""


def submit(client: Client, name: str, function: Callable[..., Any], *arguments: Any) -> Future:
    """One task, shown as `sbc-<name>` on the dashboard. Tasks are idempotent, so a fault gets a second try.

    Futures, and lists of futures, must be the first arguments.
    """
    inputs = list(takewhile(_is_awaited, arguments))
    # The scheduler keeps a record of each group of tasks for good, and a plain string is a group of its own.
    key = f"sbc-{name}-{client.id[-12:]}", uuid.uuid4().hex
    with _needing_the_scheduler(client):
        future: Future = client.submit(Task(function, *arguments[len(inputs) :]), *inputs, key=key, retries=1)
    return future


def _is_awaited(argument: Any) -> bool:
    return isinstance(argument[0] if isinstance(argument, list) and argument else argument, Future)


@contextmanager
def freeing_the_task_slot() -> Iterator[None]:
    """Inside a Dask task, let the worker run other tasks meanwhile: those that we wait for may need this very slot."""
    with ExitStack() as stack:
        with suppress(ValueError, AttributeError, KeyError):  # no task, not a thread of Dask's pool, or already freed
            secede()
            stack.callback(rejoin)
        yield


def result_of(future: Future) -> Any:
    """Wait for a task's result. A dead worker or a lack of memory is raised as `Crash`."""
    try:
        with freeing_the_task_slot(), _needing_the_scheduler(future.client):
            return future.result()
    except KilledWorker as error:
        raise Crash("it killed its worker each time; a decoder crashed or memory ran out") from error
    except MemoryError as error:
        raise Crash("it ran its worker out of memory") from error


class Work(NamedTuple):
    """What `map_items` runs. `start` submits the tasks of one batch of items, and returns the last one's future.

    That future holds a list with an outcome for each item, or with `lone` the outcome of the batch's only item.
    """

    start: Callable[[Client, list[Any]], Future]
    lone: bool = False


def each(name: str, function: Callable[..., Any], *arguments: Any) -> Work:
    """One task for each batch, which calls `function(item, *arguments)` on its items in turn."""
    return Work(lambda client, batch: submit(client, name, _call_on_each, batch, function, arguments))


def graph_of(start: Callable[[Any], Future]) -> Work:
    """Several tasks for each item, which `start(item)` submits."""
    return Work(lambda _, batch: start(*batch), lone=True)


def _call_on_each(batch: list[Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Any]:
    return [function(item, *arguments) for item in batch]


def one_by_one(items: Iterable[T]) -> Iterator[list[T]]:
    return ([item] for item in items)


def _raise(_: object, error: SbcError) -> None:
    raise error


def map_items(
    client: Client,
    work: Work,
    items: Iterable[T],
    *,
    batches: Callable[[Iterable[T]], Iterable[list[T]]] = one_by_one,
    blame: Callable[[T], object] | None = None,
    on_error: Callable[[T, SbcError], None] = _raise,
    wanted: Callable[[T], bool] = lambda item: True,
) -> Iterator[tuple[T, Any]]:
    """Run `work` on the cluster, and yield each item with its result as they finish.

    `items` is drawn only as there is room. A task fails one item by *returning* an SbcError as its outcome; an error
    that it raises ends the run. The items of a batch that kills its worker may only have shared it with the culprit,
    so they are run again one at a time, before any new batch.

    Parameters
    ----------
    batches
        Groups the items into the lists that make one job. By default each is alone.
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
            for batch, future in _finish(
                client, lambda: None if suspects else next(remaining, None), partial(work.start, client)
            ):
                try:
                    yield from results(batch, future)
                except Crash:
                    suspects.extend(batch)
            if not suspects:
                return
            for item in filter(wanted, suspects):
                try:
                    yield from results([item], work.start(client, [item]))
                except Crash as crash:
                    yield item, Crash(f"{blame(item)}: {crash}") if blame else crash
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


def _finish(client: Client, draw: Callable[[], T | None], start: Callable[[T], Future]) -> Iterator[tuple[T, Future]]:
    """Keep a few jobs running for each thread until `draw` gives None, and yield each with its finished future."""
    running: dict[Future, T] = {}
    finished = as_completed(loop=client.loop, raise_errors=False)
    room, counted = 1, -_RECOUNT_SECONDS
    try:
        while True:
            with _needing_the_scheduler(client):
                if time.monotonic() - counted >= _RECOUNT_SECONDS:  # workers join and leave
                    room, counted = _JOBS_PER_THREAD * max(1, sum(client.nthreads().values())), time.monotonic()
                while len(running) < room and (job := draw()) is not None:
                    future = start(job)
                    running[future] = job
                    finished.add(future)
            if not running:
                return
            future = next(finished)
            yield running.pop(future), future
    finally:
        for future in running:
            future.release()


@contextmanager
def _needing_the_scheduler(client: Client) -> Iterator[None]:
    """Turn the various errors that Dask raises when the scheduler is lost into one SbcError."""
    try:
        yield
    except SbcError:
        raise
    except Exception as error:
        if client.status == "running" and not isinstance(error, CancelledError | CommClosedError):
            raise
        raise SbcError("the scheduler was lost or cancelled the work; run the command again to resume") from error
