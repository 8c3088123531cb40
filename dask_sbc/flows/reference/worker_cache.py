"""What a worker keeps of references between tasks. All of it can be read again from the store."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import wraps
from operator import attrgetter
from typing import Any, TypeVar

from distributed import get_worker
from distributed.system import MEMORY_LIMIT

from dask_sbc.cluster.allocator import REUSED_BYTES, return_freed_memory
from dask_sbc.composition.features.network import Network
from dask_sbc.composition.model import Model
from dask_sbc.composition.reference_index import ReferenceIndex
from dask_sbc.detection.lessons import Lessons
from dask_sbc.engine.cache import Cache
from dask_sbc.engine.composer import Composer
from dask_sbc.engine.stored import open_composer, open_index, shard_cache
from dask_sbc.process_state import clear_after_calls
from dask_sbc.store.folder import Folder
from dask_sbc.store.observations import load_lessons
from dask_sbc.store.pictures import load_network
from dask_sbc.store.records import NetworkRecord
from dask_sbc.store.reference import Alarms
from dask_sbc.store.shards import load_model, load_shard
from dask_sbc.store.state import State

T = TypeVar("T")
_SMALL_ENTRIES = 12
_caches: dict[str, Cache] = {}


def cached(key: Hashable, load: Callable[[], T], size: Callable[[Any], int] = attrgetter("nbytes")) -> T:
    """Keep something in the cache that `sbc.cache` bounds. The shards of one block stay, however small that is."""

    def load_and_trim() -> T:
        if size(value := load()) > REUSED_BYTES:
            return_freed_memory()
        return value

    cache = _caches.get("large") or _caches.setdefault("large", shard_cache(_memory()))
    return cache.get(key, load_and_trim, size)


def remembered(load: Callable[..., T]) -> Callable[..., T]:
    """Keep a function's latest few results. They lie outside the bounded cache, since every task needs them."""

    @wraps(load)
    def once(*arguments: Hashable) -> T:
        cache = _caches.get("small") or _caches.setdefault("small", Cache(_SMALL_ENTRIES))
        return cache.get((load, arguments), lambda: load(*arguments))

    return once


def clear_caches() -> None:
    """Drop all that this process keeps. A task that is running keeps what it uses."""
    _caches.clear()


clear_after_calls(clear_caches)


def _memory() -> int:
    limit = None
    with suppress(ValueError):  # outside a task
        limit = get_worker().memory_manager.memory_limit
    return int(limit or MEMORY_LIMIT)


@remembered
def model_of(reference: Folder, key: str) -> Model:
    return load_model(reference, key)


@remembered
def index_of(state: State) -> ReferenceIndex:
    folder, contents = state.folder, state.read()
    keys = [record.key for record in contents.shards]
    return open_index(folder, contents, lambda n: cached((folder, keys[n]), lambda: load_shard(folder, keys[n])))


@remembered
def lessons_of(state: State) -> Lessons:
    return load_lessons(state)


@remembered
def composer_of(state: State, alarms: Alarms) -> Composer:
    return open_composer(state, state.read(), alarms, index_of)


@remembered
def network_of(reference: Folder, record: NetworkRecord) -> Network:
    return load_network(reference, record)
