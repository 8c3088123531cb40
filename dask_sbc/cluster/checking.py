"""Checking that a cluster's scheduler and workers have this version of the package, and can see a run's files."""

import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from distributed import Client

import dask_sbc
from dask_sbc.cluster.tasks import result_of
from dask_sbc.errors import SbcError, blaming, listed
from dask_sbc.store.folder import METADATA, Folder

logger = logging.getLogger(__name__)
_SAMPLE, _MAX_NAMED, _TIMEOUT_SECONDS = 16, 5, 120


def check_workers(client: Client, sees: Sequence[str]) -> None:
    """Wait for a first worker. Raise an error that names those with another version, or no access to `sees`."""
    check, version, paths = _worker_check(), dask_sbc.__version__, _paths_to_check(sees)
    with blaming("the cluster", "be checked", OSError):
        # The scheduler unpickles every task, so it needs the package too.
        if problem := client.run_on_scheduler(check, version, {}, _TIMEOUT_SECONDS):
            raise SbcError(f"the scheduler {problem}")
        if not client.nthreads():
            logger.info("No worker has joined the scheduler yet; waiting for one.")
            result_of(client.submit(int, pure=False))  # an adaptive cluster grows only for a task
        answers = client.run(check, version, paths, _TIMEOUT_SECONDS, on_error="return")
        workers = client.scheduler_info(n_workers=-1)["workers"]
    by_problem = defaultdict(list)
    for address, answer in sorted(answers.items()):
        if answer and address in workers:  # one that has left meanwhile does no harm
            name = workers[address]["name"]
            problem = answer if isinstance(answer, str) else f"cannot be reached by the scheduler: {answer!r}"
            by_problem[problem].append(address if name == address else f"{name} ({address})")
    if by_problem:
        raise SbcError("; ".join(f"{_subject(names)} {problem}" for problem, names in by_problem.items()))


def _subject(names: list[str]) -> str:
    return f"each of the workers {listed(names, _MAX_NAMED)}" if names[1:] else f"worker {names[0]}"


def _paths_to_check(urls: Sequence[str]) -> dict[str, str]:
    """The first URLs and a sample of the rest, each with a key below it that the client sees and workers must see too.

    A store's key is its manifest, since a folder of its name may be an empty mount point.
    """
    urls = list(dict.fromkeys(map(str, urls)))
    found = {}
    for url in urls[:_SAMPLE] + urls[_SAMPLE :: len(urls) // _SAMPLE + 1]:
        place = Folder.at(url)
        with suppress(SbcError):  # what the client cannot look at, such as a link that loops, fails as an item
            if place.exists():
                found[place.url] = METADATA if place.exists(METADATA) else ""
    return found


def _worker_check() -> Callable[[str, dict[str, str], float], Awaitable[str]]:
    """Make the check that runs on each worker, and returns what is wrong there or "".

    Local functions are pickled by value. These use no global, so they run even where the package is missing.
    """

    def problem(version: str, paths: dict[str, str]) -> str:
        try:
            import dask_sbc

            if dask_sbc.__version__ != version:
                return f"has dask_sbc {dask_sbc.__version__}, and this is {version}: install the same there"
            from dask_sbc.store.folder import Folder
        except (ImportError, AttributeError) as error:
            return f"lacks dask_sbc ({error}): install {version} there"
        for url, key in paths.items():
            try:
                if not Folder(url).exists(key):
                    return f"cannot see {url}: it needs the same path, or credentials of its own"
            except ValueError as error:
                return f"cannot see {error}"
        return ""

    async def check(version: str, paths: dict[str, str], seconds: float) -> str:
        import asyncio

        try:  # in a thread, since a mount that hangs must not stop the worker's heartbeat
            return await asyncio.wait_for(asyncio.to_thread(problem, version, paths), seconds)
        except TimeoutError:
            return f"has not answered within {seconds} s, looking for {', '.join(paths) or 'dask_sbc'}"

    return check
