"""What every task does first on its worker, whoever started that worker and whenever it joined."""

import ctypes
import platform
import socket
from collections.abc import Callable
from functools import cache
from typing import Any

from dask.utils import parse_bytes

import dask_sbc
from dask_sbc.config import setting
from dask_sbc.errors import SbcError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_LARGEST_MMAP_THRESHOLD = 2**25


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
    """Dask's nanny has glibc return every freed array to the system, so that the next one is faulted in anew."""
    if platform.libc_ver()[0] == "glibc" and (kept := parse_bytes(setting("keep-freed"))):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, min(kept, 2**31 - 1))
        mallopt(_M_MMAP_THRESHOLD, min(kept, _LARGEST_MMAP_THRESHOLD))
