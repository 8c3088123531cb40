"""The evidence e(q, τ) = log p1(d_q | r_{q+τ}) − log p0(d_q), for the kernels of the search."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.distance import squared_distance
from dask_sbc.composition.shard import Shard
from dask_sbc.jit import inner

MAX_SHARDS = 3
"""How many shards one block is composed from. With one more, full shards of images would not fit a worker of 1 GB."""
IMPOSSIBLE = np.float32(-1e9)
"""The evidence of a cell that a shift takes out of its segment."""


class Pairing(NamedTuple):
    """A block of the query beside the shards that may explain it.

    A shift is (segment, dt, dy, dx), from the block's coordinates to that segment's.
    """

    shape: tuple[int, int, int]
    cells: np.ndarray
    null_bits: np.ndarray
    match_bits: np.ndarray
    segments: np.ndarray
    reference_cells: tuple[np.ndarray, ...]
    reference_kinds: tuple[np.ndarray, ...]


def pair(cells: np.ndarray, null_bits: np.ndarray, match_bits: np.ndarray, shards: Sequence[Shard]) -> Pairing:
    segments = np.concatenate([shard.segments for shard in shards])
    segments["slot"] = np.repeat(np.arange(len(shards)), [len(shard.segments) for shard in shards])
    slots = [*shards, *[shards[0]] * (MAX_SHARDS - len(shards))]  # one tuple length, so one compilation
    return Pairing(
        cells.shape[:3],
        np.array(cells, order="C").reshape(-1, cells.shape[-1]),
        null_bits.flatten(),
        match_bits,
        segments,
        tuple(shard.cells for shard in slots),
        tuple(shard.kinds for shard in slots),
    )


@inner
def evidence_at(pairing: Pairing, cell: int, references: np.ndarray, kinds: np.ndarray, row: int) -> np.float32:
    """The evidence of a block's cell given one row of a shard."""
    shell = np.uint32(np.sqrt(np.float32(squared_distance(pairing.cells, cell, references, row))))
    return pairing.null_bits[np.uint64(cell)] - pairing.match_bits[kinds[np.uint64(row)], shell]


@inner
def evidence_under(pairing: Pairing, shifts: np.ndarray, shift: int, t: int, y: int, x: int) -> np.float32:
    """The evidence of the cell at (t, y, x) under `shifts[shift]`."""
    segment = pairing.segments[shifts[shift, 0]]
    to_t, to_y, to_x = t + shifts[shift, 1], y + shifts[shift, 2], x + shifts[shift, 3]
    if not (0 <= to_t < segment.depth and 0 <= to_y < segment.height and 0 <= to_x < segment.width):
        return IMPOSSIBLE
    cell = (t * pairing.shape[1] + y) * pairing.shape[2] + x
    row = segment.offset + (to_t * segment.height + to_y) * segment.width + to_x
    return evidence_at(pairing, cell, pairing.reference_cells[segment.slot], pairing.reference_kinds[segment.slot], row)
