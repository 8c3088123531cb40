"""Feeding the cluster a bounded number of jobs at a time, so that nothing grows with the size of a run."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from typing import Any, TypeVar

from distributed import Client, Future, KilledWorker, as_completed

from dask_sbc.errors import SbcError

J = TypeVar("J")
_JOBS_PER_THREAD = 2
_RECOUNT_SECONDS = 2.0


class Crash(SbcError):
    """A job that killed its workers, or ran them out of memory."""


def submit(client: Client, name: str, function: Callable[..., Any], *arguments: Any) -> Future:
    """One task, shown as `sbc-<name>` on the dashboard. Tasks are idempotent, so a fault gets a second try."""
    future: Future = client.submit(function, *arguments, key=f"sbc-{name}-{uuid.uuid4().hex}", retries=1)
    return future


def result_of(future: Future) -> Any:
    try:
        return future.result()
    except KilledWorker as error:
        raise Crash("it killed its worker each time; a decoder crashed or memory ran out") from error
    except MemoryError as error:
        raise Crash("it ran its worker out of memory") from error
    except CancelledError as error:
        raise SbcError("the scheduler was lost or cancelled the work; run the command again to resume") from error


def run_jobs(
    client: Client,
    jobs: Iterable[J],
    start: Callable[[J], Future],
    split: Callable[[J], list[J]] = lambda job: [job],
) -> Iterator[tuple[J, Any]]:
    """Yield each job with its result, or with a Crash, as they finish. `jobs` is drawn only as there is room.

    Jobs that crash may only have shared a worker with the culprit. So they are `split`, and run again at the end
    one at a time.
    """
    suspects = []
    for job, future in _finish(client, iter(jobs), start):
        try:
            yield job, result_of(future)
        except Crash:
            suspects += split(job)
    for job in suspects:
        try:
            yield job, result_of(start(job))
        except Crash as crash:
            yield job, crash


def _finish(client: Client, jobs: Iterator[J], start: Callable[[J], Future]) -> Iterator[tuple[J, Future]]:
    running: dict[Future, J] = {}
    finished = as_completed(loop=client.loop, raise_errors=False)
    room, counted = 1, -_RECOUNT_SECONDS
    try:
        while True:
            if time.monotonic() - counted >= _RECOUNT_SECONDS:  # workers join and leave
                room, counted = _JOBS_PER_THREAD * max(1, _threads(client)), time.monotonic()
            while len(running) < room and (job := next(jobs, None)) is not None:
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


def _threads(client: Client) -> int:
    if client.status != "running":
        raise SbcError("the scheduler was lost; run the command again to resume")
    return sum(client.nthreads().values())
