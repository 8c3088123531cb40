"""Choosing a bounded number of shards for a block, so that its cost does not grow with the reference."""

from collections.abc import Sequence

import numpy as np

from dask_sbc.composition.evidence import MAX_SHARDS
from dask_sbc.composition.index import NOT_FOUND, KeyIndex, Neighbours, build_index, look_up, nothing_forbidden
from dask_sbc.composition.model import Model
from dask_sbc.composition.shard import Shard, worth_indexing

_KEYS_PER_SHARD = 8192
_MIN_VOTERS, _CELLS_PER_VOTER = 256, 128
_NEIGHBOURS = 12


def route_keys(shard: Shard) -> np.ndarray:
    """The keys that stand for a shard. They are in tree order, so even steps cover all that it holds."""
    count = len(shard.tree.keys)
    return shard.tree.keys[np.linspace(0, count - 1, min(count, _KEYS_PER_SHARD)).astype(np.intp)]


def build_router(routes: Sequence[np.ndarray]) -> KeyIndex:
    """An index whose entries name shards."""
    entries = np.zeros((sum(map(len, routes)), 4), np.uint16)
    entries[:, 0] = np.repeat(np.arange(len(routes)), [len(keys) for keys in routes])
    return build_index(np.concatenate(routes), entries)


def choose_shards(
    router: KeyIndex, shard_count: int, model: Model, cells: np.ndarray, left_out: np.ndarray | None = None
) -> list[int]:
    """The shards that together come closest to a sample of the cells (t, y, x, dimensions), taken greedily."""
    voting = worth_indexing(cells)
    if left_out is not None and (voting & ~left_out).any():
        voting &= ~left_out
    places = np.argwhere(voting).astype(np.int32)
    voters = min(len(places), max(_MIN_VOTERS, voting.size // _CELLS_PER_VOTER))
    places = places[np.linspace(0, len(places) - 1, voters).astype(np.intp)]
    found = Neighbours.none(len(places), _NEIGHBOURS)
    look_up(router, 0, model.keys.keys(cells, places), places, nothing_forbidden(shard_count), 8, found)
    log_distance = np.log1p(found.distances.astype(np.float64))
    closeness = np.zeros((len(places), shard_count))
    gain = np.where(found.distances == NOT_FOUND, 0, log_distance[:, -1:] - log_distance)
    np.maximum.at(closeness, (np.arange(len(places))[:, None], found.entries[..., 0]), gain)
    chosen: list[int] = []
    for _ in range(min(MAX_SHARDS, shard_count)):
        covered = closeness[:, chosen].max(axis=1, initial=0, keepdims=True)
        worth = np.maximum(closeness, covered).sum(axis=0)
        worth[chosen] = -1
        chosen.append(int(worth.argmax()))
    return sorted(chosen)
