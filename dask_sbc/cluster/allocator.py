"""Getting glibc to reuse the small arrays of the search, and to give back what loading a shard leaves."""

import ctypes
import os
import platform
from functools import cache

REUSED_BYTES = 2**23
"""The arrays of a block are smaller than this, and those of a shard larger."""
_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_NANNYS_TRIM_THRESHOLD = "65536"


@cache
def keep_freed_arrays() -> None:
    """Make glibc keep freed arrays for reuse, where it would return each to the system and fault in the next anew.

    This lasts as long as the process, so callers heed `sbc.tune-allocator`.
    """
    if _LIBC and os.environ.get("MALLOC_TRIM_THRESHOLD_") == _NANNYS_TRIM_THRESHOLD:
        _LIBC.mallopt(_M_MMAP_THRESHOLD, REUSED_BYTES)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 4 * REUSED_BYTES)
    else:
        bytes(REUSED_BYTES)  # left to itself, glibc raises both thresholds when a block of this size is freed


def return_freed_memory() -> None:
    """Give freed memory back to the system. Zarr's threads would keep theirs, which counts against a worker's limit."""
    if _LIBC:
        _LIBC.malloc_trim(0)
