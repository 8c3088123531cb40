"""A reference as the search sees it, and the way from a window's cells to its composition."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.features.descriptor import Descriptor
from dask_sbc.composition.gather import BlockFindings, Composition, gather, shift_bits
from dask_sbc.composition.growth import MAX_SHARDS
from dask_sbc.composition.index import NOT_FOUND, KeyIndex, Neighbours, build_index, look_up, nothing_forbidden
from dask_sbc.composition.model import Model
from dask_sbc.composition.refine import Prices
from dask_sbc.composition.search import ANY, IGNORED, Block, Exclusion, Grown, Terms, search_block
from dask_sbc.composition.shape_codes import ShapeCode
from dask_sbc.composition.shard import Shard, worth_indexing
from dask_sbc.imaging.filters import soft_floor

_KEYS_PER_SHARD, _ROUTER_KEYS = 8192, 2**20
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
    def of(cls, shard_keys: Iterable[np.ndarray], extents: np.ndarray) -> "Router":
        """From each shard's `route_keys`. Many shards keep fewer each, so that the router does not grow with them."""
        share = max(1, _ROUTER_KEYS // len(extents))
        routes = [keys[:: math.ceil(len(keys) / share)].copy() for keys in shard_keys]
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


Area = tuple[slice, slice, slice]
_FLOOR_BITS = 2


def window_edges(steps: int, depth: int) -> list[int]:
    """Where an item's windows begin, and its end. A short remainder joins the last window."""
    return [*range(0, max(1, steps - depth // 4), depth), steps]


def block_areas(shape: Sequence[int], block: Sequence[int]) -> list[Area]:
    """The blocks that tile a window (t, y, x). Each spans the window's whole time."""
    rows, columns = ([slice(at, min(at + block[i], shape[i])) for at in range(0, shape[i], block[i])] for i in (1, 2))
    return [(slice(0, shape[0]), y, x) for y, x in product(rows, columns)]


@dataclass(frozen=True)
class ReferenceIndex:
    """A reference's model and shards, ready to be searched.

    `volumes` are the shapes (n, 3) of the items that a shift may lead into, and how many have each. Few shards need no
    `router`.
    """

    descriptor: Descriptor
    model: Model
    volumes: tuple[np.ndarray, np.ndarray | int]
    shard_count: int
    shard: Callable[[int], Shard]
    router: Router | None = None

    def shards_for(self, block: Block, exclusion: Exclusion | None = None) -> list[Shard]:
        numbers = self.router.choose_shards(block, self.model, exclusion) if self.router else range(self.shard_count)
        return [self.shard(number) for number in numbers]

    def grow(self, block: Block, exclusion: Exclusion | None = None) -> Grown:
        terms = Terms(self.descriptor.rounds, self._shift_bits(block), exclusion)
        return search_block(block, self.shards_for(block, exclusion), self.model, terms)

    def search(
        self, block: Block, code: ShapeCode, exclusion: Exclusion | None = None, haste: bool = False
    ) -> BlockFindings:
        """Grow regions, and refine them at whichever of the code's prices for a face gives the best lower bound."""
        grown = self.grow(block, exclusion)
        region_bits = self._shift_bits(block) + math.log2(math.prod(block.cells.shape[:3])) + 1
        faces = 6 if self.descriptor.temporal else 4
        prices = (Prices(face, region_bits, faces, haste) for face in (code.face_bits, *code.other_face_bits))
        trials = [grown.refined(one) for one in prices]
        if len(trials) == 1:
            return trials[0]
        return max(trials, key=lambda findings: self.gather([findings._replace(corner=(0, 0, 0))], 0, code).lower)

    def _shift_bits(self, block: Block) -> float:
        return shift_bits(block.cells.shape[:3], *self.volumes)

    def gather(self, blocks: Sequence[BlockFindings], start: int, code: ShapeCode) -> Composition:
        shapes, counts = self.volumes
        return gather(blocks, start, shapes, code, counts)

    def irregularity(self, remaining: np.ndarray) -> np.ndarray:
        """The bits that remain of each cell, pooled over its neighbourhood, beyond what a good match leaves.

        The floor at 0 is soft, so that the faint rim of a defect still ranks above the background.
        """
        usual = np.float32(self.model.null.weights @ self.model.typical_bits)
        counted = remaining > IGNORED / 2
        pooled = self.descriptor.pool((remaining - usual) * counted)
        floored = soft_floor(pooled, _FLOOR_BITS)
        return np.rint(floored * counted * 64) / np.float32(64)  # finer steps mean nothing, and do not compress
