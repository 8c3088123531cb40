"""Changing what a whole process shares, from several threads at once, so that nothing outlives the last call."""

import re
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import wraps
from typing import Any, TypeVar

T = TypeVar("T")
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
    """The duration of a call, for which the caches registered with `clear_after_calls` keep their contents."""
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
