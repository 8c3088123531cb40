"""Opening the index of a stored reference. Its shards are read when a search first needs them."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from dask_sbc.composition.growth import MAX_SHARDS
from dask_sbc.composition.reference_index import ReferenceIndex, Router, descriptor_for
from dask_sbc.composition.shard import Shard
from dask_sbc.store.contents import Contents, ShardRecord
from dask_sbc.store.folder import Folder
from dask_sbc.store.shards import load_model, load_routes

_ROUTER_KEYS = 2**20


def open_index(folder: Folder, contents: Contents, shard: Callable[[str], Shard]) -> ReferenceIndex:
    """`shard` gives the shard of a key, from the caller's cache."""
    keys = [record.key for record in contents.shards]
    return ReferenceIndex(
        descriptor_for(contents.settings.temporal),
        load_model(folder, contents.model),
        contents.volume_shapes(),
        len(keys),
        lambda number: shard(keys[number]),
        _router(folder, contents.shards) if len(keys) > MAX_SHARDS else None,
    )


def _router(folder: Folder, shards: Sequence[ShardRecord]) -> Router:
    """Many shards get fewer keys each, so that the router does not grow with the reference."""
    share = max(1, _ROUTER_KEYS // len(shards))
    routes = (load_routes(folder, shard.key) for shard in shards)
    extents = np.array([shard.extent for shard in shards])
    return Router.of([keys[:: math.ceil(len(keys) / share)].copy() for keys in routes], extents)
