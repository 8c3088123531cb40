"""Choosing a bounded number of shards for a block, so that its cost does not grow with the reference."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.evidence import MAX_SHARDS
from dask_sbc.composition.index import NOT_FOUND, KeyIndex, Neighbours, build_index, look_up, nothing_forbidden
from dask_sbc.composition.model import Model
from dask_sbc.composition.search import ANY, Block, Exclusion
from dask_sbc.composition.shard import Shard, worth_indexing

_KEYS_PER_SHARD = 8192
_MIN_VOTERS, _CELLS_PER_VOTER = 256, 128
_NEIGHBOURS = 12


def route_keys(shard: Shard) -> np.ndarray:
    """The keys that stand for a shard. They are in tree order, so even steps cover all that it holds."""
    count = len(shard.tree.keys)
    return shard.tree.keys[np.linspace(0, count - 1, min(count, _KEYS_PER_SHARD)).astype(np.intp)]


class Router(NamedTuple):
    """An index whose entries name shards, and each shard's first and last item and time step, (shards, 2, 2)."""

    tree: KeyIndex
    extents: np.ndarray

    @classmethod
    def of(cls, routes: Sequence[np.ndarray], extents: np.ndarray) -> "Router":
        entries = np.zeros((sum(map(len, routes)), 4), np.uint16)
        entries[:, 0] = np.repeat(np.arange(len(routes)), [len(keys) for keys in routes])
        return cls(build_index(np.concatenate(routes), entries), extents)

    def choose_shards(self, block: Block, model: Model, exclusion: Exclusion | None = None) -> list[int]:
        """The shards that together come closest to a sample of the block's cells, taken greedily."""
        cells, barred = block.cells[block.area], self._barred(block, exclusion)
        voting = worth_indexing(cells)
        if (voting & ~block.left_out).any():
            voting &= ~block.left_out
        places = np.argwhere(voting).astype(np.int32)
        voters = min(len(places), max(_MIN_VOTERS, voting.size // _CELLS_PER_VOTER))
        places = places[np.linspace(0, len(places) - 1, voters).astype(np.intp)]
        found, forbidden = Neighbours.none(len(places), _NEIGHBOURS), nothing_forbidden(len(barred))
        forbidden[barred] = -ANY, ANY
        look_up(self.tree, 0, model.keys.keys(cells, places), places, forbidden, 8, found)
        log_distance = np.log1p(found.distances.astype(np.float64))
        closeness = np.zeros((len(places), len(barred)))
        gain = np.where(found.distances == NOT_FOUND, 0, log_distance[:, -1:] - log_distance)
        np.maximum.at(closeness, (np.arange(len(places))[:, None], found.entries[..., 0]), gain)
        chosen: list[int] = []
        for _ in range(min(MAX_SHARDS, len(barred))):
            covered = closeness[:, chosen].max(axis=1, initial=0, keepdims=True)
            worth = np.where(barred, -1, np.maximum(closeness, covered).sum(axis=0))
            worth[chosen] = -2
            chosen.append(int(worth.argmax()))
        return sorted(chosen)

    def _barred(self, block: Block, exclusion: Exclusion | None) -> np.ndarray:
        """The shards that the exclusion leaves nothing of. They are the most like the block, and of no use to it."""
        if exclusion is None or exclusion.reach[1:] != (ANY, ANY):
            return np.zeros(len(self.extents), np.bool_)
        items, steps = self.extents[:, 0], self.extents[:, 1]
        first, last = block.start + block.area[0].start, block.start + block.area[0].stop - 1
        farthest = np.maximum(steps[:, 1] - first, last - steps[:, 0])
        return np.asarray((items == exclusion.item).all(axis=1) & (farthest < exclusion.reach[0]))
