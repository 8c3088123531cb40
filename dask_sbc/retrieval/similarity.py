"""The similarity of two items: the bits that each saves of the other, for each cell that tells anything."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.gather import Composition
from dask_sbc.composition.reference_index import ReferenceIndex, block_areas, window_edges
from dask_sbc.composition.search import Block, Grown
from dask_sbc.composition.shape_codes import OutlineCode
from dask_sbc.composition.shard import Segment, build_shard


class Saving(NamedTuple):
    """The bits that the best regions save of some cells, and the number of those cells."""

    bits: float
    cells: int


def index_of_segments(
    segments: Sequence[Segment], like: ReferenceIndex, volume_shapes: np.ndarray | None = None
) -> ReferenceIndex:
    """A library of just these segments, under the model of another."""
    shards = [build_shard(segments, like.model.null, like.model.keys)]
    shapes = np.array([segment.cells.shape[:3] for segment in segments]) if volume_shapes is None else volume_shapes
    return ReferenceIndex(like.descriptor, like.model, shapes, 1, shards.__getitem__)


def _windows(segment: Segment, block: Sequence[int], ignored: np.ndarray | None) -> Iterator[list[Block]]:
    for first, last in pairwise(window_edges(len(segment.cells), block[0])):
        cells, left_out = segment.cells[first:last], None if ignored is None else ignored[first:last]
        yield [Block(cells, segment.start + first, area, left_out) for area in block_areas(cells.shape[:3], block)]


def grow_windows(
    index: ReferenceIndex, segment: Segment, block: Sequence[int], ignored: np.ndarray
) -> Iterator[list[Grown]]:
    """The regions in each block of each window of a volume, within one task. `ignored` is (t, y, x)."""
    return ([index.grow(one) for one in blocks] for blocks in _windows(segment, block, ignored))


def compose_windows(index: ReferenceIndex, segment: Segment, block: Sequence[int]) -> Iterator[Composition]:
    """Compose a whole volume window by window within one task."""
    code = OutlineCode(index.descriptor.temporal)
    for blocks in _windows(segment, block, None):
        yield index.gather([index.search(one, code) for one in blocks], blocks[0].start, code)


def saving(index: ReferenceIndex, segment: Segment, informative: np.ndarray, block: Sequence[int]) -> Saving:
    """What a library saves of the `telling` cells of a volume, composed from those cells alone.

    Overlapping descriptors count each observation many times. Charging a shift as many times restores the
    advantage of large pieces, which is what tells a skip from a run.
    """
    index = replace(index, shift_weight=index.descriptor.overlap)
    shares = (one.claims.share for window in grow_windows(index, segment, block, ~informative) for one in window)
    return Saving(math.fsum(share.sum(dtype=np.float64) for share in shares), int(informative.sum()))


def similarity(forward: Saving, backward: Saving) -> float:
    """The mean of both directions' bits a cell. One alone would not do: a two-handed wave contains a one-handed one."""
    return (forward.bits / forward.cells + backward.bits / backward.cells) / 2
