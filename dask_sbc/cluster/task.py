"""What every task does first on its worker, whoever started that worker and whenever it joined."""

import ctypes
import os
import platform
import socket
from collections.abc import Callable
from functools import cache
from typing import Any

import dask_sbc
from dask_sbc.errors import SbcError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_NANNYS_TRIM_THRESHOLD = "65536"
_REUSED_BYTES = 2**23  # the arrays of a block, and not those of a shard


class Task:
    """A function with its last arguments. Dask would search those for futures, and rebuild every tuple in them."""

    def __init__(self, function: Callable[..., Any], *last: Any) -> None:
        self._function, self._last, self._version = function, last, dask_sbc.__version__

    def __call__(self, *first: Any) -> Any:
        if self._version != dask_sbc.__version__:  # its results might differ silently
            raise SbcError(
                f"a worker on {socket.gethostname()} has dask_sbc {dask_sbc.__version__}, and this is {self._version}: "
                "install the same there, and run the command again"
            )
        _keep_freed_memory()
        return self._function(*first, *self._last)


@cache
def _keep_freed_memory() -> None:
    """Keep glibc from returning each freed array to the system, which would fault the next one in anew."""
    if platform.libc_ver()[0] == "glibc" and os.environ.get("MALLOC_TRIM_THRESHOLD_") == _NANNYS_TRIM_THRESHOLD:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _REUSED_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 4 * _REUSED_BYTES)
    else:
        bytes(_REUSED_BYTES)  # left to itself, glibc raises both thresholds when a block of this size is freed
