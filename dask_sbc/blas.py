"""Limiting BLAS and OpenMP to one thread, so that sums do not depend on the number of cores."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import lru_cache

from threadpoolctl import LibController, ThreadpoolController

from dask_sbc.process_state import reference_counted


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Run the block with one thread in every BLAS and OpenMP library that is loaded.

    Blocks may nest, and overlap in several threads: the earlier limits return when the last one ends. Some libraries
    keep a limit for each thread, so enter this in the thread that computes.
    """
    with ExitStack() as stack:
        for filepath, library in _libraries(len(sys.modules)).items():
            stack.enter_context(_limit(library) if _is_per_thread(library) else _limit_for_process(filepath))
        yield


@lru_cache(maxsize=1)
def _libraries(imported_modules: int) -> dict[str, LibController]:
    """Finding them takes milliseconds, so it is done again only after an import, which may have loaded another."""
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
    # For OpenBLAS the public method heeds only the first thread that calls it, and another may have to lift the limit.
    set_threads = getattr(library, "_real_set_num_threads", library.set_num_threads)
    before = library.num_threads
    set_threads(1)
    try:
        yield
    finally:
        set_threads(before)
