"""The similarity of two items: the bits that each saves of the other, for each cell that tells anything."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.gather import Composition
from dask_sbc.composition.library import Library, block_areas, window_edges
from dask_sbc.composition.search import Block
from dask_sbc.composition.shape_codes import OutlineCode
from dask_sbc.composition.shard import Segment, build_shard


class Saving(NamedTuple):
    """The bits that the best regions save of some cells, and the number of those cells."""

    bits: float
    cells: int


def small_library(segments: Sequence[Segment], like: Library, volume_shapes: np.ndarray | None = None) -> Library:
    """A library of just these segments, under the model of another."""
    shards = [build_shard(segments, like.model.null, like.model.keys)]
    shapes = np.array([segment.cells.shape[:3] for segment in segments]) if volume_shapes is None else volume_shapes
    return Library(like.descriptor, like.model, shapes, 1, shards.__getitem__)


def compose_windows(
    library: Library, segment: Segment, block: Sequence[int], ignored: np.ndarray | None = None, outlines: bool = True
) -> Iterator[Composition]:
    """Compose a volume window by window within one task. `ignored` is (t, y, x)."""
    code = OutlineCode(library.descriptor.temporal)
    for first, last in pairwise(window_edges(len(segment.cells), block[0])):
        cells, start = segment.cells[first:last], segment.start + first
        left_out = None if ignored is None else ignored[first:last]
        blocks = [Block(cells, start, area, left_out) for area in block_areas(cells.shape[:3], block)]
        yield library.gather([library.search(one, code, outlines=outlines) for one in blocks], start, code)


def saving(library: Library, segment: Segment, telling: np.ndarray, block: Sequence[int]) -> Saving:
    """What a library saves of the `telling` cells of a volume, composed from those cells alone.

    Overlapping descriptors count each observation many times. Charging a shift as many times restores the
    advantage of large pieces, which is what tells a skip from a run.
    """
    library = replace(library, shift_weight=library.descriptor.overlap)
    windows = compose_windows(library, segment, block, ~telling, outlines=False)
    remaining = np.concatenate([window.remaining for window in windows])[telling]
    null_bits, _ = library.model.null.evaluate(segment.cells[telling])
    return Saving(float((null_bits - remaining).sum(dtype=np.float64)), len(remaining))


def similarity(forward: Saving, backward: Saving) -> float:
    """The mean of both directions' bits a cell. One alone would not do: a two-handed wave contains a one-handed one."""
    return (forward.bits / forward.cells + backward.bits / backward.cells) / 2
