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


def run_task(version: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the function for a client of this version. Another version's results might differ silently."""
    if version != dask_sbc.__version__:
        raise SbcError(
            f"a worker on {socket.gethostname()} has dask_sbc {dask_sbc.__version__}, and this is {version}: "
            "install the same there, and run the command again"
        )
    _keep_freed_memory()
    return function(*arguments)


@cache
def _keep_freed_memory() -> None:
    """Dask's nanny has glibc return every freed array to the system, so that the next one is faulted in anew."""
    if platform.libc_ver()[0] == "glibc" and (kept := parse_bytes(setting("keep-freed"))):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, min(kept, 2**31 - 1))
        mallopt(_M_MMAP_THRESHOLD, min(kept, _LARGEST_MMAP_THRESHOLD))
