"""The similarity of two items: the bits for each informative cell that composing one from the other saves."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.model import NullModel
from dask_sbc.composition.reference_index import ReferenceIndex, block_areas, window_edges
from dask_sbc.composition.search import Block
from dask_sbc.composition.shape_codes import OutlineCode
from dask_sbc.composition.shard import Segment, build_shard


class Saving(NamedTuple):
    """The bits that composition saves over the null model, and the number of cells that were composed."""

    bits: float
    cells: int


def index_of_segments(segments: Sequence[Segment], like: ReferenceIndex, volume_shapes: np.ndarray) -> ReferenceIndex:
    """A reference index of just these segments, with the model and descriptor of `like`."""
    shards = [build_shard(segments, like.model.null, like.model.keys)]
    return ReferenceIndex(like.descriptor, like.model, (volume_shapes, 1), 1, shards.__getitem__)


def windows_to_compose(segment: Segment, block: Sequence[int], null: NullModel) -> list[list[Block]]:
    """The blocks of each of a segment's windows, ready to be composed from many references with this null model."""
    windows = []
    for first, last in pairwise(window_edges(len(segment.cells), block[0])):
        cells, start = segment.cells[first:last], segment.start + first
        areas = block_areas(cells.shape[:3], block)
        windows.append([Block(cells, start, area, null=null.evaluate(cells[area])) for area in areas])
    return windows


def ges_bounds(index: ReferenceIndex, windows: Sequence[Sequence[Block]]) -> tuple[float, float]:
    """The lower and the upper bound of GES in bits, summed over the windows."""
    code = OutlineCode(index.descriptor.temporal)
    composed = (index.gather([index.search(one, code) for one in blocks], blocks[0].start, code) for blocks in windows)
    lowers, uppers = zip(*((window.lower, window.upper) for window in composed), strict=True)
    return math.fsum(lowers), math.fsum(uppers)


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


def mutual_similarity(forward: Saving, backward: Saving) -> float:
    """The bits saved for each cell in the poorer direction. It is high only if neither item holds more than the other.

    >>> mutual_similarity(Saving(bits=300.0, cells=100), Saving(bits=50.0, cells=50))
    1.0
    """
    return float(min(forward.bits / forward.cells, backward.bits / backward.cells))
