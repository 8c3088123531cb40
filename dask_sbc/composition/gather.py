"""The gather: stitch a window's blocks into regions, select them, and give PES and both GES bounds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from skimage.measure import label as label_connected

from dask_sbc.composition.shape_codes import ShapeCode

MIN_REGION_COUNTS = 1000
REGION = np.dtype(
    [
        ("item", np.int32),
        ("mirrored", np.bool_),
        ("shift", np.int64, 3),
        ("box", np.int64, (3, 2)),
        ("cells", np.int64),
        ("les", np.float64),
        ("length", np.float64),
    ]
)
"""A region of the lower bound. Its box is (axis, (from, until)) in the query item's cells."""


class BlockFindings(NamedTuple):
    """What the search found in the block of a window that starts at `corner`.

    `shifts` (n, 5) holds (item, mirrored, dt, dy, dx) from the query item's coordinates to the reference
    item's. The rest is (t, y, x): each cell's row in `shifts` or −1, its evidence there, the best LES / |R| of the
    regions grown, and the bits that the best of them leaves unexplained.
    """

    corner: tuple[int, int, int]
    shifts: np.ndarray
    owner: np.ndarray
    evidence: np.ndarray
    pes: np.ndarray
    remaining: np.ndarray


class Composition(NamedTuple):
    """One window, composed. `pieces` holds each cell's row in `regions` plus one, or 0."""

    regions: np.ndarray
    pieces: np.ndarray
    pes: np.ndarray
    remaining: np.ndarray
    log_n: float

    @property
    def lower(self) -> float:
        """Σ [LES(R) − length(s)] − log N."""
        return float((self.regions["les"] - self.regions["length"]).sum() - self.log_n)

    @property
    def upper(self) -> float:
        """Σ PES(q)."""
        return float(self.pes.sum(dtype=np.float64))


def shift_bits(query_shape: Sequence[int], reference_shapes: np.ndarray) -> float:
    """log2 of the number of shifts that make a window overlap one of the volumes (n, 3)."""
    return math.log2((reference_shapes + np.array(query_shape) - 1).astype(np.float64).prod(axis=1).sum())


def gather(blocks: Sequence[BlockFindings], start: int, reference_shapes: np.ndarray, code: ShapeCode) -> Composition:
    """Compose the window that `blocks` tile, which begins at time step `start` of its item."""
    shape = tuple(np.max([np.add(block.corner, block.owner.shape) for block in blocks], axis=0))
    shifts, numbers = np.unique(np.concatenate([block.shifts for block in blocks]), axis=0, return_inverse=True)
    owner = np.zeros(shape, np.int32)
    evidence, pes, remaining = (np.zeros(shape, np.float32) for _ in range(3))
    first = 0
    for block in blocks:
        area = tuple(slice(at, at + size) for at, size in zip(block.corner, block.owner.shape, strict=True))
        owner[area] = np.append(numbers.ravel()[first : first + len(block.shifts)] + 1, 0)[block.owner]
        evidence[area], pes[area], remaining[area] = block.evidence, block.pes, block.remaining
        first += len(block.shifts)

    # Equal shifts now share a number, so labelling joins pieces across the edges of blocks.
    labels, count = label_connected(owner, background=0, connectivity=1, return_num=True)
    labels = labels.astype(np.int32, order="C")
    region_shift = np.zeros(count + 1, np.int32)
    region_shift[labels] = owner
    boxes = np.array([[(s.start, s.stop) for s in box] for box in ndimage.find_objects(labels)], np.int64)
    boxes = boxes.reshape(count, 3, 2)

    regions = np.zeros(count, REGION)
    chosen = shifts[region_shift[1:] - 1]
    regions["item"], regions["mirrored"], regions["shift"] = chosen[:, 0], chosen[:, 1], chosen[:, 2:]
    regions["cells"] = np.bincount(labels.ravel(), minlength=count + 1)[1:]
    regions["les"] = np.bincount(labels.ravel(), evidence.ravel(), count + 1)[1:]
    regions["les"] -= shift_bits(shape, reference_shapes)
    regions["length"] = code.lengths(labels, boxes)
    regions["box"] = boxes
    regions["box"][:, 0] += start

    # These regions join the pool that PES is taken from, which is why lower ≤ upper.
    savings = np.append(0, regions["les"] / regions["cells"]).astype(np.float32)
    np.maximum(pes, savings[labels], out=pes)
    pays = regions["les"] > regions["length"]
    pieces = np.append(0, np.cumsum(pays) * pays).astype(np.int32)[labels]
    return Composition(regions[pays], pieces, pes, remaining, math.log2(max(MIN_REGION_COUNTS, labels.size + 1)))
