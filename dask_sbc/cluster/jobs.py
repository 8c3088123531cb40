"""Feeding the cluster a bounded number of jobs at a time, so that nothing grows with the size of a run."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from itertools import chain, takewhile
from typing import Any, TypeVar

from distributed import Client, Future, KilledWorker, as_completed
from distributed.comm import CommClosedError

from dask_sbc.cluster.task import Task
from dask_sbc.errors import SbcError

J = TypeVar("J")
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


def result_of(future: Future) -> Any:
    try:
        with _needing_the_scheduler(future.client):
            return future.result()
    except KilledWorker as error:
        raise Crash("it killed its worker each time; a decoder crashed or memory ran out") from error
    except MemoryError as error:
        raise Crash("it ran its worker out of memory") from error


def run_jobs(
    client: Client,
    jobs: Iterable[J],
    start: Callable[[J], Future],
    split: Callable[[J], Iterable[J]] = lambda job: [job],
) -> Iterator[tuple[J, Any]]:
    """Yield each job with its result, or with a Crash, as they finish. `jobs` is drawn only as there is room.

    Jobs that crash may only have shared a worker with the culprit. So they are `split` and run again one at a
    time. That comes before any new job, so that the caller can drop what is left of an item that has failed.
    """
    remaining = iter(jobs)
    suspects: list[J] = []
    while True:
        for job, future in _finish(client, lambda: None if suspects else next(remaining, None), start):
            try:
                yield job, result_of(future)
            except Crash:
                suspects.append(job)
        if not suspects:
            return
        for job in chain.from_iterable(map(split, suspects)):
            try:
                yield job, result_of(start(job))
            except Crash as crash:
                yield job, crash
        suspects.clear()


def _finish(client: Client, draw: Callable[[], J | None], start: Callable[[J], Future]) -> Iterator[tuple[J, Future]]:
    running: dict[Future, J] = {}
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
    """Dask has a different error for each moment at which the scheduler may go."""
    try:
        yield
    except SbcError:
        raise
    except Exception as error:
        if client.status == "running" and not isinstance(error, CancelledError | CommClosedError):
            raise
        raise SbcError("the scheduler was lost or cancelled the work; run the command again to resume") from error
