"""Joining a window's blocks into regions, keeping those whose LES exceeds their length, and computing the bounds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from skimage.measure import label as label_connected

from dask_sbc.composition.shape_codes import ShapeCode
from dask_sbc.composition.shard import split_pose
from dask_sbc.jit import kernel

ReferenceVolumes = tuple[np.ndarray, np.ndarray | int]
"""The shapes (n, 3) in cells of a reference's items, and how many items have each."""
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
        ("turn", np.int16),
    ]
)
"""A region of the lower bound. `box` is (axis, (start, stop)) in the query item's cells; `turn` is in degrees."""


class BlockRegions(NamedTuple):
    """The search's result for the block that starts at `corner` in its window.

    `shifts` (n, 5) holds (item, pose, dt, dy, dx), from the query item's coordinates to the reference item's. The maps
    are (t, y, x). `owner` is each cell's row in `shifts` or −1, `evidence` its e(q, τ) there, `pes` its best LES / |R|,
    and `remaining` the bits that its best region leaves unexplained. `excused` holds its `suppressed_causes`, if any.
    """

    corner: tuple[int, int, int]
    shifts: np.ndarray
    owner: np.ndarray
    evidence: np.ndarray
    pes: np.ndarray
    remaining: np.ndarray
    excused: np.ndarray | None = None

    @property
    def area(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.corner, self.owner.shape, strict=True))


class Composition(NamedTuple):
    """The regions, PES and unexplained bits of one window.

    `regions` is a REGION table. `pieces` (t, y, x) holds each cell's row in it plus one, or 0 outside all regions.
    """

    regions: np.ndarray
    pieces: np.ndarray
    pes: np.ndarray
    remaining: np.ndarray
    log_n: float

    @property
    def lower(self) -> float:
        """The lower bound of GES in bits: Σ [LES(R) − length(s)] − log N."""
        return float((self.regions["les"] - self.regions["length"]).sum() - self.log_n)

    @property
    def upper(self) -> float:
        """The upper bound of GES in bits: Σ PES(q)."""
        return float(self.pes.sum(dtype=np.float64))


def shift_bits(query_shape: Sequence[int], reference_shapes: np.ndarray, counts: np.ndarray | int = 1) -> float:
    """Cost of coding one shift, uniformly among those under which the window overlaps a reference item.

    Parameters
    ----------
    query_shape : (3,) sequence of int
        Window size in cells, as (t, y, x).
    reference_shapes : (n, 3) ndarray of int
        The sizes in cells of the reference's items.
    counts : (n,) ndarray of int, optional
        How many items have each size. A mirrored or turned one counts anew.

    Returns
    -------
    bits : float
        −log2 P(shift), subtracted once in each region's LES.

    Examples
    --------
    >>> shift_bits((1, 1, 1), np.array([[1, 4, 4]]))
    4.0
    """
    return math.log2(((reference_shapes + np.array(query_shape) - 1).astype(np.float64).prod(axis=1) * counts).sum())


def distinct_rows(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows, and each row's number among them. Comparing bytes is far faster than `axis=0`."""
    rows = np.ascontiguousarray(table).view(f"V{table.shape[1] * table.itemsize}").ravel()
    _, first, numbers = np.unique(rows, return_index=True, return_inverse=True)
    return table[first], numbers


def gather(blocks: Sequence[BlockRegions], start: int, code: ShapeCode, volumes: ReferenceVolumes) -> Composition:
    """Join the blocks of one window into regions, and compute LES, PES and the bounds of GES.

    Parameters
    ----------
    blocks : sequence of BlockRegions
        They tile the window.
    start : int
        The window's first time step in its item.
    code : ShapeCode
        Gives length(s).
    volumes : tuple
        The `reference_shapes` and `counts` of `shift_bits`.

    Returns
    -------
    Composition
        Only regions whose LES exceeds their length are listed. All values are in bits.

    Examples
    --------
    Four cells have 10 bits of evidence each under one shift, which is one of 16.

    >>> from dask_sbc.composition.shape_codes import OutlineCode
    >>> owner, zeros = np.zeros((1, 2, 2), np.int32), np.zeros((1, 2, 2), np.float32)
    >>> block = BlockRegions((0, 0, 0), np.zeros((1, 5), np.int64), owner, zeros + 10, zeros, zeros)
    >>> window = gather([block], 0, OutlineCode(temporal=False), (np.array([[1, 3, 3]]), 1))
    >>> window.regions["les"], round(window.lower, 2), window.upper
    (array([36.]), 10.35, 36.0)
    """
    shape = tuple(np.max([np.add(block.corner, block.owner.shape) for block in blocks], axis=0))
    shifts, numbers = distinct_rows(np.concatenate([block.shifts for block in blocks]))
    owner = np.zeros(shape, np.int32)
    evidence, pes, remaining = (np.zeros(shape, np.float32) for _ in range(3))
    first = 0
    for block in blocks:
        area = block.area
        owner[area] = np.append(numbers[first : first + len(block.shifts)] + 1, 0)[block.owner]
        evidence[area], pes[area], remaining[area] = block.evidence, block.pes, block.remaining
        first += len(block.shifts)

    # Equal shifts now share a number, so labelling joins pieces across the edges of blocks.
    labels, count = label_connected(owner, background=0, connectivity=1, return_num=True)
    labels = labels.astype(np.int32, order="C")
    shift_numbers, cells, total_evidence, boxes = _measure_regions(labels, count, owner, evidence)

    regions = np.zeros(count, REGION)
    chosen = shifts[shift_numbers - 1]
    regions["item"], regions["shift"] = chosen[:, 0], chosen[:, 2:]
    regions["mirrored"], regions["turn"] = split_pose(chosen[:, 1])
    regions["cells"], regions["les"] = cells, total_evidence - shift_bits(shape, *volumes)
    regions["length"] = code.lengths(labels, boxes)
    regions["box"] = boxes
    regions["box"][:, 0] += start

    # These regions join the pool that PES is taken from, which is why lower ≤ upper.
    savings = np.append(0, regions["les"] / regions["cells"]).astype(np.float32)
    np.maximum(pes, savings[labels], out=pes)
    is_kept = regions["les"] > regions["length"]
    pieces = np.append(0, np.cumsum(is_kept) * is_kept).astype(np.int32)[labels]
    return Composition(regions[is_kept], pieces, pes, remaining, math.log2(max(MIN_REGION_COUNTS, labels.size + 1)))


@kernel
def _measure_regions(labels: np.ndarray, count: int, owner: np.ndarray, evidence: np.ndarray) -> tuple[np.ndarray, ...]:
    """The owner, number of cells, total evidence and box of each of the regions 1..count."""
    owners, cells, totals = np.zeros(count, np.int64), np.zeros(count, np.int64), np.zeros(count)
    boxes = np.zeros((count, 3, 2), np.int64)
    boxes[:, :, 0] = labels.size
    for t in range(labels.shape[0]):
        for y in range(labels.shape[1]):
            for x in range(labels.shape[2]):
                region = labels[t, y, x] - 1
                if region >= 0:
                    owners[region] = owner[t, y, x]
                    cells[region] += 1
                    totals[region] += evidence[t, y, x]
                    for axis, at in enumerate((t, y, x)):
                        boxes[region, axis, 0] = min(boxes[region, axis, 0], at)
                        boxes[region, axis, 1] = max(boxes[region, axis, 1], at + 1)
    return owners, cells, totals, boxes
