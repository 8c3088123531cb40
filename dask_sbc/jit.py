"""The two ways in which kernels are compiled: serial, without the GIL, and cached on disk."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numba.extending

F = TypeVar("F", bound=Callable[..., Any])
intrinsic: Any = numba.extending.intrinsic  # its own type counts the typing context as an argument


def kernel(function: F, **options: Any) -> F:
    """Compile a function that Python calls. Dask supplies the parallelism."""
    options.update(nogil=True, error_model="numpy")
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # neither the package nor the home folder can hold the cache
        return cast(F, numba.njit(**options)(function))


def inner(function: F) -> F:
    """Compile a function that only kernels call, and that allocates nothing.

    Without numba's runtime, passing an array costs no atomic reference count.
    """
    internal: dict[str, Any] = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, numba.njit(error_model="numpy", forceinline=True, **internal)(function))
