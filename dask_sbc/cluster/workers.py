"""Checks of a cluster's workers before work is given to them: version, access to the data, and memory."""

import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from dask.utils import format_bytes
from distributed import Client

import dask_sbc
from dask_sbc.cluster.jobs import result_of
from dask_sbc.errors import SbcError, blaming
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import MANIFEST

logger = logging.getLogger(__name__)
_SAMPLE = 16
_MOST_NAMED = 5
_PATIENCE_SECONDS = 120


def check_workers(client: Client, sees: Sequence[str]) -> None:
    """Wait for a first worker. Raise an error that names those with another version, or no access to `sees`."""
    probe, version, landmarks = _probe(), dask_sbc.__version__, _landmarks(sees)
    with blaming("the cluster", "be checked", OSError):
        # The scheduler unpickles every task, so it needs the package too.
        if fault := client.run_on_scheduler(probe, version, {}, _PATIENCE_SECONDS):
            raise SbcError(f"the scheduler {fault}")
        if not client.nthreads():
            logger.info("No worker has joined the scheduler yet; waiting for one.")
            result_of(client.submit(int, pure=False))  # an adaptive cluster grows only for a task
        answers = client.run(probe, version, landmarks, _PATIENCE_SECONDS, on_error="return")
        workers = client.scheduler_info(n_workers=-1)["workers"]
    at_fault = defaultdict(list)
    for address, answer in sorted(answers.items()):
        if answer and address in workers:  # one that has left meanwhile does no harm
            name = workers[address]["name"]
            fault = answer if isinstance(answer, str) else f"cannot be reached by the scheduler: {answer!r}"
            at_fault[fault].append(address if name == address else f"{name} ({address})")
    if at_fault:
        raise SbcError("; ".join(f"{_subject(names)} {fault}" for fault, names in at_fault.items()))


def require_memory(client: Client, what: str, nbytes: int) -> None:
    """Raise an error about `what` if `nbytes` is more than the memory per thread of the smallest worker."""
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    shares = [worker["memory_limit"] // worker["nthreads"] for worker in workers if worker["memory_limit"]]
    if shares and nbytes > min(shares):
        raise SbcError(
            f"{what}: needs {format_bytes(nbytes)} of memory, and the smallest worker has {format_bytes(min(shares))} "
            "for each thread; give workers more memory or fewer threads"
        )


def _subject(names: list[str]) -> str:
    if len(names) == 1:
        return f"worker {names[0]}"
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return f"each of the workers {', '.join(names[:_MOST_NAMED])}{more}"


def _landmarks(urls: Sequence[str]) -> dict[str, str]:
    """What workers must find: for the first URLs and a sample of the rest, a key there that the client can see.

    A store's key is its manifest, since a folder of its name may be an empty mount point.
    """
    urls = list(dict.fromkeys(map(str, urls)))
    found = {}
    for url in urls[:_SAMPLE] + urls[_SAMPLE :: len(urls) // _SAMPLE + 1]:
        place = Folder.at(url)
        with suppress(SbcError):  # what the client cannot look at, such as a link that loops, fails as an item
            if place.exists():
                found[place.url] = MANIFEST if place.exists(MANIFEST) else ""
    return found


def _probe() -> Callable[[str, dict[str, str], float], Awaitable[str]]:
    """Make the check that runs on each worker, and returns what is wrong there or "".

    Local functions are pickled by value. These use no global, so they run even where the package is missing.
    """

    def fault(version: str, landmarks: dict[str, str]) -> str:
        try:
            import dask_sbc

            if dask_sbc.__version__ != version:
                return f"has dask_sbc {dask_sbc.__version__}, and this is {version}: install the same there"
            from dask_sbc.store.folder import Folder
        except (ImportError, AttributeError) as error:
            return f"lacks dask_sbc ({error}): install {version} there"
        for url, key in landmarks.items():
            try:
                if not Folder(url).exists(key):
                    return f"cannot see {url}: it needs the same path, or credentials of its own"
            except ValueError as error:
                return f"cannot see {error}"
        return ""

    async def probe(version: str, landmarks: dict[str, str], seconds: float) -> str:
        import asyncio

        try:  # in a thread, since a mount that hangs must not stop the worker's heartbeat
            return await asyncio.wait_for(asyncio.to_thread(fault, version, landmarks), seconds)
        except TimeoutError:
            return f"has not answered within {seconds} s, looking for {', '.join(landmarks) or 'dask_sbc'}"

    return probe
