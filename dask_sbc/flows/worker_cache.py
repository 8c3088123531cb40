"""What a worker keeps of references between tasks. All of it can be read again from the store."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter
from typing import Any, TypeVar, cast

import numpy as np
from dask.utils import parse_bytes
from distributed import get_worker
from distributed.system import MEMORY_LIMIT

from dask_sbc.cluster.allocator import REUSED_BYTES, return_freed_memory
from dask_sbc.composition.evidence import MAX_SHARDS
from dask_sbc.composition.library import Library, descriptor_for
from dask_sbc.composition.model import Model
from dask_sbc.composition.routing import Router
from dask_sbc.config import setting
from dask_sbc.store.contents import ShardRecord, State
from dask_sbc.store.folder import Folder
from dask_sbc.store.shards import load_model, load_routes, load_shard

T = TypeVar("T")
_ROUTER_KEYS = 2**20
_lock = threading.RLock()  # threads that want the same shard wait for one read of it
_MEMORY_SHARE = 0.2
_large: OrderedDict[Any, tuple[Any, int]] = OrderedDict()


def cached(key: Any, load: Callable[[], T], size: Callable[[Any], int] = attrgetter("nbytes")) -> T:
    """Keep something in the cache that `sbc.cache` bounds. The shards of one block stay, however small that is."""
    with _lock:
        if key not in _large:
            # Room is made first, or a full cache and the newcomer would be in memory together.
            sizes = [nbytes for _, nbytes in _large.values()]
            excess = sum(sizes) + max(sizes, default=0) - _capacity()
            while excess > 0 and len(_large) >= MAX_SHARDS:
                excess -= _large.popitem(last=False)[1][1]
            value = load()
            _large[key] = value, size(value)
            if size(value) > REUSED_BYTES:
                return_freed_memory()
        _large.move_to_end(key)
        return cast(T, _large[key][0])


def _capacity() -> int:
    if (configured := setting("cache")) is not None:
        return int(parse_bytes(configured))
    limit = None
    with suppress(ValueError):  # outside a task
        limit = get_worker().memory_manager.memory_limit
    return int(_MEMORY_SHARE * (limit or MEMORY_LIMIT))


@lru_cache(maxsize=8)
def model_of(reference: Folder, key: str) -> Model:
    return load_model(reference, key)


def once_for_all_threads(load: Callable[[State], T]) -> Callable[[State], T]:
    """Keep what is loaded for the latest few states. It lies outside the cache, since every task needs it."""
    remembered = lru_cache(maxsize=4)(load)

    def locked(state: State) -> T:
        with _lock:
            return remembered(state)

    return locked


@once_for_all_threads
def library_of(state: State) -> Library:
    contents, folder = state.read(), state.folder
    keys = [shard.key for shard in contents.shards]
    return Library(
        descriptor_for(contents.settings.temporal),
        model_of(folder, contents.model),
        contents.volume_shapes(),
        len(keys),
        lambda number: cached((folder, keys[number]), lambda: load_shard(folder, keys[number])),
        _router(folder, contents.shards) if len(keys) > MAX_SHARDS else None,
    )


def _router(folder: Folder, shards: Sequence[ShardRecord]) -> Router:
    """Many shards get fewer keys each, so that the router does not grow with the reference."""
    share = max(1, _ROUTER_KEYS // len(shards))
    routes = (load_routes(folder, shard.key) for shard in shards)
    extents = np.array([shard.extent for shard in shards])
    return Router.of([keys[:: math.ceil(len(keys) / share)].copy() for keys in routes], extents)
