"""A reference as the search sees it, and the way from a window's cells to its composition."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from dask_sbc.composition.descriptors import Descriptor
from dask_sbc.composition.gather import BlockFindings, Composition, gather, shift_bits
from dask_sbc.composition.image_descriptor import ImageDescriptor
from dask_sbc.composition.model import Model
from dask_sbc.composition.routing import Router
from dask_sbc.composition.search import IGNORED, Block, Exclusion, Grown, Terms, search_block
from dask_sbc.composition.shape_codes import ShapeCode
from dask_sbc.composition.shard import Shard
from dask_sbc.composition.tidying import Prices
from dask_sbc.composition.video_descriptor import VideoDescriptor

Area = tuple[slice, slice, slice]
_FLOOR_BITS = 2


def descriptor_for(temporal: bool) -> Descriptor:
    return VideoDescriptor() if temporal else ImageDescriptor()


def window_edges(steps: int, depth: int) -> list[int]:
    """Where an item's windows begin, and its end. A short remainder joins the last window."""
    return [*range(0, max(1, steps - depth // 4), depth), steps]


def block_areas(shape: Sequence[int], block: Sequence[int]) -> list[Area]:
    """The blocks that tile a window (t, y, x). Each spans the window's whole time."""
    rows, columns = ([slice(at, min(at + block[i], shape[i])) for at in range(0, shape[i], block[i])] for i in (1, 2))
    return [(slice(0, shape[0]), y, x) for y, x in product(rows, columns)]


@dataclass(frozen=True)
class Library:
    """`volume_shapes` (n, 3) are the items that a shift may lead into. Few shards need no `router`.

    A region is grown only if it pays for its shift `shift_weight` times over. The bounds charge it once.
    """

    descriptor: Descriptor
    model: Model
    volume_shapes: np.ndarray
    shard_count: int
    shard: Callable[[int], Shard]
    router: Router | None = None
    shift_weight: int = 1

    def shards_for(self, block: Block, exclusion: Exclusion | None = None) -> list[Shard]:
        numbers = self.router.choose_shards(block, self.model, exclusion) if self.router else range(self.shard_count)
        return [self.shard(number) for number in numbers]

    def grow(self, block: Block, exclusion: Exclusion | None = None) -> Grown:
        terms = Terms(self.descriptor.rounds, self._shift_bits(block), exclusion)
        return search_block(block, self.shards_for(block, exclusion), self.model, terms)

    def search(self, block: Block, code: ShapeCode, exclusion: Exclusion | None = None) -> BlockFindings:
        """Grow regions, and tidy them at whichever of the code's prices for a face gives the best lower bound."""
        grown = self.grow(block, exclusion)
        region_bits = self._shift_bits(block) + math.log2(math.prod(block.cells.shape[:3])) + 1
        faces = 6 if self.descriptor.temporal else 4
        trials = [grown.tidied(Prices(face, region_bits, faces)) for face in (code.face_bits, *code.other_face_bits)]
        if len(trials) == 1:
            return trials[0]
        return max(trials, key=lambda findings: self.gather([findings._replace(corner=(0, 0, 0))], 0, code).lower)

    def _shift_bits(self, block: Block) -> float:
        return self.shift_weight * shift_bits(block.cells.shape[:3], self.volume_shapes)

    def gather(self, blocks: Sequence[BlockFindings], start: int, code: ShapeCode) -> Composition:
        return gather(blocks, start, self.volume_shapes, code)

    def irregularity(self, remaining: np.ndarray) -> np.ndarray:
        """The bits that remain of each cell, pooled over its neighbourhood, beyond what a good match leaves.

        The floor at 0 is soft, so that the faint rim of a defect still ranks above the background.
        """
        usual = np.float32(self.model.null.weights @ self.model.typical_bits)
        counted = remaining > IGNORED / 2
        pooled = self.descriptor.pool((remaining - usual) * counted)
        floored = np.maximum(pooled, 0) + _FLOOR_BITS * np.log2(1 + np.exp2(-np.abs(pooled) / _FLOOR_BITS))
        return np.rint(floored * counted * 64) / np.float32(64)  # finer steps mean nothing, and do not compress
