"""Caches that threads share."""

import threading
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

from zict import LRU

from dask_sbc.process_state import clear_after_calls

T = TypeVar("T")


class Cache:
    """Keeps what was used last, up to `capacity` bytes, and always the last `least` entries.

    Threads that want the same key wait for one load of it. A load blocks no other key.
    """

    def __init__(self, capacity: int, least: int = 1) -> None:
        # No entry weighs more than this share, which is what lets the last few stay however large they are.
        share = max(1, capacity // least)
        self._entries: LRU[Hashable, tuple[Any, int]] = LRU(share * least, {}, weight=lambda _, e: min(e[1], share))
        self._loading: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self._lock, self._heaviest = threading.Lock(), 0.0

    def get(self, key: Hashable, load: Callable[[], T], size: Callable[[T], int] = lambda _: 1) -> T:
        """The value under `key`, which is loaded if it is not held. `size` gives its bytes."""
        with self._lock:
            loading = self._loading.setdefault(key, threading.RLock())
        with loading:
            with self._lock:
                if key in self._entries:
                    return cast(T, self._entries[key][0])
                # Room is made first, or a full cache and the newcomer would be in memory together.
                self._entries.evict_until_below_target(self._entries.n - self._heaviest)
            value = load()
            with self._lock:
                self._entries[key] = value, size(value)
                self._heaviest = max(self._heaviest, self._entries.weights.get(key, 0))
            return value

    def clear(self) -> None:
        """Drop all entries. Running tasks keep the values that they hold."""
        with self._lock:
            self._entries.clear()


def remembered(load: Callable[..., T], most: int = 16) -> Callable[..., T]:
    """Cache a function's latest `most` results until the last `keeping_caches` block ends."""
    results = Cache(most)
    clear_after_calls(results.clear)

    @wraps(load)
    def once(*arguments: Hashable) -> T:
        return results.get(arguments, lambda: load(*arguments))

    return once
