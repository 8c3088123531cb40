"""What every task does first on its worker, whoever started that worker and whenever it joined."""

import socket
from collections.abc import Callable
from typing import Any

import dask_sbc
from dask_sbc.cluster.allocator import keep_freed_arrays
from dask_sbc.config import setting
from dask_sbc.errors import SbcError


class Task:
    """A function to run on a worker, after checking that the worker has the client's version of this package.

    The `last` arguments are bound here to hide them from Dask, which would search them for futures and rebuild every
    tuple in them.
    """

    def __init__(self, function: Callable[..., Any], *last: Any) -> None:
        self._function, self._last, self._version = function, last, dask_sbc.__version__

    def __call__(self, *first: Any) -> Any:
        if self._version != dask_sbc.__version__:  # its results might differ silently
            raise SbcError(
                f"a worker on {socket.gethostname()} has dask_sbc {dask_sbc.__version__}, and this is {self._version}: "
                "install the same there, and run the command again"
            )
        if setting("tune-allocator"):
            keep_freed_arrays()
        return self._function(*first, *self._last)
