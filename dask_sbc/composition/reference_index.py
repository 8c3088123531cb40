"""A searchable reference: choosing the shards for each block, searching them, and turning the result into scores."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.features.descriptor import Descriptor
from dask_sbc.composition.gather import BlockRegions, Composition, ReferenceVolumes, gather, shift_bits
from dask_sbc.composition.growth import MAX_SHARDS
from dask_sbc.composition.index import NOT_FOUND, KeyIndex, Neighbours, build_index, look_up, nothing_forbidden
from dask_sbc.composition.model import Model
from dask_sbc.composition.refine import RegionCosts
from dask_sbc.composition.search import IGNORED, UNLIMITED, Block, Exclusion, GrownRegions, search_block
from dask_sbc.composition.shape_codes import ShapeCode
from dask_sbc.composition.shard import Shard, changed_cells
from dask_sbc.imaging.filters import rounded_bits, soft_floor

_KEYS_PER_SHARD, _ROUTER_KEYS = 8192, 2**20
_MIN_VOTERS, _CELLS_PER_VOTER = 256, 128
_NEIGHBOURS, _LEAVES = 12, 8


def route_keys(shard: Shard) -> np.ndarray:
    """A sample of a shard's keys for the `Router`. They are in tree order, so even steps cover them all."""
    return _evenly_spaced(shard.tree.keys, _KEYS_PER_SHARD)


def _evenly_spaced(rows: np.ndarray, most: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), most)).astype(np.intp)]


class Router(NamedTuple):
    """Chooses the shards to search for a block, through a small k-d tree of keys from all of them.

    `extents` (shards, 2, 2) holds each shard's first and last item, and its first and last time step.
    """

    tree: KeyIndex
    extents: np.ndarray

    @classmethod
    def of(cls, shard_keys: Iterable[np.ndarray], extents: np.ndarray) -> "Router":
        """Build it from each shard's `route_keys`, thinned so that its size does not grow with the number of shards."""
        share = max(1, _ROUTER_KEYS // len(extents))
        routes = [keys[:: math.ceil(len(keys) / share)].copy() for keys in shard_keys]
        entries = np.zeros((sum(map(len, routes)), 4), np.uint16)
        entries[:, 0] = np.repeat(np.arange(len(routes)), [len(keys) for keys in routes])
        return cls(build_index(np.concatenate(routes), entries), extents)

    def choose_shards(self, block: Block, model: Model, exclusion: Exclusion | None = None) -> list[int]:
        """Greedily choose the shards that together come closest to a sample of the block's cells."""
        excluded = self._excluded(block, exclusion)
        closeness = self._closeness(block, model, excluded)
        chosen: list[int] = []
        for _ in range(min(MAX_SHARDS, len(excluded))):
            covered = closeness[:, chosen].max(axis=1, initial=0, keepdims=True)
            coverage = np.where(excluded, -1, np.maximum(closeness, covered).sum(axis=0))
            coverage[chosen] = -2
            chosen.append(int(coverage.argmax()))
        return sorted(chosen)

    def _closeness(self, block: Block, model: Model, excluded: np.ndarray) -> np.ndarray:
        """(sampled cells, shards): by what log factor a shard's best key is nearer than the cell's last neighbour."""
        cells = block.cells[block.area]
        voting = changed_cells(cells)
        if (voting & ~block.left_out).any():
            voting &= ~block.left_out
        places = np.argwhere(voting).astype(np.int32)
        places = _evenly_spaced(places, max(_MIN_VOTERS, voting.size // _CELLS_PER_VOTER))
        found, forbidden = Neighbours.none(len(places), _NEIGHBOURS), nothing_forbidden(len(excluded))
        forbidden[excluded] = -UNLIMITED, UNLIMITED
        look_up(self.tree, 0, model.keys.keys(cells, places), places, forbidden, _LEAVES, found)
        log_distance = np.log1p(found.distances.astype(np.float64))
        closeness = np.zeros((len(places), len(excluded)))
        gain = np.where(found.distances == NOT_FOUND, 0, log_distance[:, -1:] - log_distance)
        np.maximum.at(closeness, (np.arange(len(places))[:, None], found.entries[..., 0]), gain)
        return closeness

    def _excluded(self, block: Block, exclusion: Exclusion | None) -> np.ndarray:
        """A mask of the shards that are wholly excluded. They resemble the block most, and would waste a slot."""
        if exclusion is None or exclusion.reach[1:] != (UNLIMITED, UNLIMITED):
            return np.zeros(len(self.extents), np.bool_)
        items, steps = self.extents[:, 0], self.extents[:, 1]
        first, last = block.start + block.area[0].start, block.start + block.area[0].stop - 1
        farthest = np.maximum(steps[:, 1] - first, last - steps[:, 0])
        own = np.unique([exclusion.item, *exclusion.related])
        held = own.searchsorted(items[:, 1], side="right") - own.searchsorted(items[:, 0])
        is_own = (held == items[:, 1] - items[:, 0] + 1) & (farthest < exclusion.reach[0])
        return is_own | (items[:, 0] >= exclusion.first_hidden)


Area = tuple[slice, slice, slice]
_FLOOR_BITS = 2


def window_edges(steps: int, depth: int, start: int = 0) -> list[int]:
    """The edges of the windows of `depth` that cover `steps` time steps. A short remainder joins the last window."""
    return [*range(start, start + max(1, steps - depth // 4), depth), start + steps]


def block_areas(shape: Sequence[int], block: Sequence[int]) -> list[Area]:
    """The blocks that tile a window (t, y, x). Each spans the window's whole time."""
    rows, columns = ([slice(at, min(at + block[i], shape[i])) for at in range(0, shape[i], block[i])] for i in (1, 2))
    return [(slice(0, shape[0]), y, x) for y, x in product(rows, columns)]


@dataclass(frozen=True)
class ReferenceIndex:
    """A reference's model and shards, ready to be searched.

    `shard` loads a shard by its number. Without a `router`, every block searches all shards.
    """

    descriptor: Descriptor
    model: Model
    volumes: ReferenceVolumes
    shard_count: int
    shard: Callable[[int], Shard]
    router: Router | None = None

    def shards_for(self, block: Block, exclusion: Exclusion | None = None) -> list[Shard]:
        numbers = self.router.choose_shards(block, self.model, exclusion) if self.router else range(self.shard_count)
        return [self.shard(number) for number in numbers]

    def grow(self, block: Block, exclusion: Exclusion | None = None) -> GrownRegions:
        shards = self.shards_for(block, exclusion)
        return search_block(block, shards, self.model, self.descriptor.rounds, self._shift_bits(block), exclusion)

    def search(self, block: Block, code: ShapeCode, exclusion: Exclusion | None = None) -> BlockRegions:
        """Grow regions, refine them under each of the code's face costs, and keep the best lower bound."""
        grown = self.grow(block, exclusion)
        region_bits = self._shift_bits(block) + math.log2(math.prod(block.cells.shape[:3])) + 1
        trials = [grown.refined(RegionCosts(face, region_bits, self.descriptor.temporal)) for face in code.face_costs]
        if len(trials) == 1:
            return trials[0]
        return max(trials, key=lambda trial: self.gather([trial._replace(corner=(0, 0, 0))], 0, code).lower)

    def _shift_bits(self, block: Block) -> float:
        return shift_bits(block.cells.shape[:3], *self.volumes)

    def gather(self, blocks: Sequence[BlockRegions], start: int, code: ShapeCode) -> Composition:
        return gather(blocks, start, code, self.volumes)

    def irregularity(self, remaining: np.ndarray) -> np.ndarray:
        """Turn unexplained bits (t, y, x) into irregularity: their local mean beyond a typical match's.

        The floor at 0 is soft, so that the faint rim of a defect still ranks above the background.
        """
        usual = np.float32(self.model.null.weights @ self.model.typical_bits)
        counted = remaining > IGNORED / 2
        pooled = self.descriptor.pool((remaining - usual) * counted)
        return rounded_bits(soft_floor(pooled, _FLOOR_BITS) * counted)
