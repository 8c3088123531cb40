"""State that a whole process shares: caches, warning filters, BLAS threads and the memory allocator.

Calls may overlap in several threads. Except for the allocator, each change is undone when the last of them ends.
"""

import ctypes
import os
import platform
import re
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache, lru_cache, wraps
from typing import Any, TypeVar

from threadpoolctl import LibController, ThreadpoolController

T = TypeVar("T")
REUSED_BYTES = 2**23
"""The arrays of a block are smaller than this, and those of a shard larger."""
_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_NANNY_TRIM_THRESHOLD = "65536"
_cache_clearers: list[Callable[[], None]] = []


def reference_counted(manager: Callable[..., AbstractContextManager[T]]) -> Callable[..., AbstractContextManager[T]]:
    """Make overlapping uses of a context manager share one: the first enters it, and the last leaves it.

    Uses with different arguments are counted apart. The last use may be in another thread than the first.
    """
    lock = threading.Lock()
    users = Counter[Hashable]()
    entered: dict[Hashable, tuple[T, ExitStack]] = {}

    @contextmanager
    @wraps(manager)
    def use(*arguments: Hashable) -> Iterator[T]:
        with lock:
            if arguments not in entered:
                stack = ExitStack()
                entered[arguments] = stack.enter_context(manager(*arguments)), stack
            users[arguments] += 1
        try:
            yield entered[arguments][0]
        finally:
            with lock:
                users[arguments] -= 1
                if not users[arguments]:
                    entered.pop(arguments)[1].close()

    return use


def clear_after_calls(clear: Callable[[], None]) -> None:
    """Register the function that empties a cache of users' data. It runs when the last `keeping_caches` ends."""
    _cache_clearers.append(clear)


@reference_counted
@contextmanager
def keeping_caches() -> Iterator[None]:
    """Keep the caches that are registered with `clear_after_calls` until the last such block ends."""
    try:
        yield
    finally:
        for clear in _cache_clearers:
            clear()


@contextmanager
def ignoring_warnings(message: str = "", category: type[Warning] = Warning, module: str = "") -> Iterator[None]:
    """Add an "ignore" filter, as `warnings.filterwarnings` would, and take that one filter out afterwards.

    `warnings.catch_warnings` puts back the whole list, and with it filters that other threads have since removed.
    """
    entry = "ignore", re.compile(message, re.IGNORECASE), category, re.compile(module), 0
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        # Another thread's `catch_warnings` may have swapped in a copy, and will put the first list back.
        current: Any = warnings.filters
        for held in [filters] if current is filters else [filters, current]:
            with suppress(ValueError):
                held.remove(entry)


@cache
def keep_freed_arrays() -> None:
    """Make glibc reuse freed arrays, instead of returning each to the system and page-faulting the next one in.

    This lasts as long as the process, so callers check `sbc.tune-allocator` first.
    """
    if _LIBC and os.environ.get("MALLOC_TRIM_THRESHOLD_") == _NANNY_TRIM_THRESHOLD:
        _LIBC.mallopt(_M_MMAP_THRESHOLD, REUSED_BYTES)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 4 * REUSED_BYTES)
    else:
        bytes(REUSED_BYTES)  # by default, glibc raises both thresholds when a block of this size is freed


def return_freed_memory() -> None:
    """Give freed memory back to the system. What zarr's threads free would still count against a worker's limit."""
    if _LIBC:
        _LIBC.malloc_trim(0)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Run the block with one thread in every BLAS and OpenMP library that is loaded.

    Sums then do not depend on the number of cores. Blocks may nest, and overlap in several threads: the earlier limits
    return when the last one ends. Some libraries keep a limit for each thread, so enter this in the one that computes.
    """
    with ExitStack() as stack:
        for filepath, library in _libraries(len(sys.modules)).items():
            stack.enter_context(_limit(library) if _is_per_thread(library) else _limit_for_process(filepath))
        yield


@lru_cache(maxsize=1)
def _libraries(imported_modules: int) -> dict[str, LibController]:
    """The loaded libraries by path. The search is slow, so it is repeated only after a new import."""
    return {library.filepath: library for library in ThreadpoolController().lib_controllers}


def _is_per_thread(library: LibController) -> bool:
    if library.internal_api == "openblas":
        return bool(library.threading_layer == "openmp")
    return library.internal_api in ("openmp", "mkl")


@reference_counted
def _limit_for_process(filepath: str) -> AbstractContextManager[None]:
    return _limit(_libraries(len(sys.modules))[filepath])


@contextmanager
def _limit(library: LibController) -> Iterator[None]:
    # For OpenBLAS the public method works only in the first thread to call it, and another may have to lift the limit.
    set_threads = getattr(library, "_real_set_num_threads", library.set_num_threads)
    before = library.num_threads
    set_threads(1)
    try:
        yield
    finally:
        set_threads(before)
