"""The large things that a worker keeps between tasks. All of them can be read again from their stores."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

from distributed import get_worker
from distributed.system import MEMORY_LIMIT

from dask_sbc.composition.shard import Shard
from dask_sbc.engine.cache import Cache
from dask_sbc.engine.loading import shard_cache
from dask_sbc.process_state import REUSED_BYTES, clear_after_calls, return_freed_memory
from dask_sbc.store.reference_arrays import ReferenceStore

T = TypeVar("T")
_caches: dict[str, Cache] = {}
clear_after_calls(_caches.clear)


def cached(key: Hashable, load: Callable[[], T], size: Callable[[Any], int] = attrgetter("nbytes")) -> T:
    """Keep something in the cache that `sbc.cache` bounds. The shards of one block stay, however small that is."""

    def load_and_trim() -> T:
        if size(value := load()) > REUSED_BYTES:
            return_freed_memory()
        return value

    cache = _caches.get("large") or _caches.setdefault("large", shard_cache(_memory()))
    return cache.get(key, load_and_trim, size)


def _memory() -> int:
    limit = None
    with suppress(ValueError):  # outside a task
        limit = get_worker().memory_manager.memory_limit
    return int(limit or MEMORY_LIMIT)


@dataclass(frozen=True)
class WorkerStore(ReferenceStore):
    """A reference whose shards are kept in the cache of whichever worker reads them."""

    PRELOADS = False

    def load_shard(self, key: str) -> Shard:
        return cached((self.folder, key), partial(super().load_shard, key))
