"""The similarity of two items: the bits for each informative cell that composing one from the other saves."""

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
    """The bits that composition saves over the null model, and the number of cells that were composed."""

    bits: float
    cells: int


def index_of_segments(
    segments: Sequence[Segment], like: ReferenceIndex, volume_shapes: np.ndarray | None = None
) -> ReferenceIndex:
    """A reference index of just these segments, with the model and descriptor of `like`."""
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
    """Grow regions in a segment, and yield each window's blocks. `ignored` (t, y, x) cells are left out."""
    return ([index.grow(one) for one in blocks] for blocks in _windows(segment, block, ignored))


def compose_windows(index: ReferenceIndex, segment: Segment, block: Sequence[int]) -> Iterator[Composition]:
    """Compose a segment from the reference in this process, and yield each window's composition."""
    code = OutlineCode(index.descriptor.temporal)
    for blocks in _windows(segment, block, None):
        yield index.gather([index.search(one, code) for one in blocks], blocks[0].start, code)


def saving(index: ReferenceIndex, segment: Segment, informative: np.ndarray, block: Sequence[int]) -> Saving:
    """The bits saved by composing only the `informative` cells (t, y, x) of a segment from `index`.

    Overlapping descriptors count each observation many times. Charging a shift as many times restores the advantage of
    large regions, without which similar actions, such as skipping and running, are confused.
    """
    index = replace(index, shift_weight=index.descriptor.overlap)
    shares = (one.claims.share for window in grow_windows(index, segment, block, ~informative) for one in window)
    return Saving(math.fsum(share.sum(dtype=np.float64) for share in shares), int(informative.sum()))


def similarity(forward: Saving, backward: Saving) -> float:
    """The symmetric similarity of two items.

    One direction would not do: a two-handed wave contains all of a one-handed one.

    Parameters
    ----------
    forward, backward : Saving
        Of the query composed from the reference item, and the reverse.

    Returns
    -------
    float
        The mean over both directions of the bits saved for each cell.

    Examples
    --------
    >>> similarity(Saving(bits=300.0, cells=100), Saving(bits=50.0, cells=50))
    2.0
    """
    return (forward.bits / forward.cells + backward.bits / backward.cells) / 2
