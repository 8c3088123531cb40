"""Growing regions from seeds: a flood fill over the cells that a shift explains better than earlier regions do."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.index import in_box, squared_distance
from dask_sbc.composition.shard import Shard
from dask_sbc.jit import inner, kernel

MAX_SHARDS = 3
"""How many shards one block is composed from. With one more, full shards of images would not fit a worker of 1 GB."""
IMPOSSIBLE = np.float32(-1e9)
"""The evidence of a cell that a shift moves outside its reference segment."""


class MatchContext(NamedTuple):
    """A block of the query and the reference shards to match it with, as flat arrays for the kernels.

    A shift is (segment, dt, dy, dx), from the block's coordinates to that segment's.
    """

    shape: tuple[int, int, int]
    cells: np.ndarray
    null_bits: np.ndarray
    match_bits: np.ndarray
    segments: np.ndarray
    reference_cells: tuple[np.ndarray, ...]
    reference_components: tuple[np.ndarray, ...]


def match_context(
    cells: np.ndarray, null_bits: np.ndarray, match_bits: np.ndarray, shards: Sequence[Shard]
) -> MatchContext:
    """Bundle a block's descriptors (t, y, x, dimensions), their −log2 p0 and the −log2 p1 table with shards."""
    segments = np.concatenate([shard.segments for shard in shards])
    segments["slot"] = np.repeat(np.arange(len(shards)), [len(shard.segments) for shard in shards])
    slots = [*shards, *[shards[0]] * (MAX_SHARDS - len(shards))]  # one tuple length, so one compilation
    return MatchContext(
        cells.shape[:3],
        np.array(cells, order="C").reshape(-1, cells.shape[-1]),
        null_bits.flatten(),
        match_bits,
        segments,
        tuple(shard.cells for shard in slots),
        tuple(shard.components for shard in slots),
    )


@inner
def evidence_at(
    context: MatchContext, cell: int, references: np.ndarray, components: np.ndarray, row: int
) -> np.float32:
    """e = log2 p1(d | r) − log2 p0(d) in bits, for the block's flat `cell` and the shard's `row`."""
    shell = np.uint32(np.sqrt(np.float32(squared_distance(context.cells, cell, references, row))))
    return context.null_bits[np.uint64(cell)] - context.match_bits[components[np.uint64(row)], shell]


@inner
def evidence_under(context: MatchContext, shifts: np.ndarray, shift: int, t: int, y: int, x: int) -> np.float32:
    """e(q, τ) in bits for the cell q = (t, y, x) and τ = `shifts[shift]`, or IMPOSSIBLE. Only kernels can call it."""
    segment = context.segments[shifts[shift, 0]]
    to_t, to_y, to_x = t + shifts[shift, 1], y + shifts[shift, 2], x + shifts[shift, 3]
    if not (0 <= to_t < segment.depth and 0 <= to_y < segment.height and 0 <= to_x < segment.width):
        return IMPOSSIBLE
    cell = (t * context.shape[1] + y) * context.shape[2] + x
    row = segment.offset + (to_t * segment.height + to_y) * segment.width + to_x
    references, components = context.reference_cells[segment.slot], context.reference_components[segment.slot]
    return evidence_at(context, cell, references, components, row)


UNASSIGNED = -1
_TAKEOVER_MARGIN = np.float32(0.85)
"""Evidence is scaled by this when it competes for a cell. Otherwise every shift would refill a still background."""
_NEIGHBOUR_STEPS = ((0, 0, 1), (0, 0, -1), (0, 1, 0), (0, -1, 0), (1, 0, 0), (-1, 0, 0))
"""From a cell to those that share a face with it. The first four stay in the frame."""


class CellAssignments(NamedTuple):
    """Each cell's best region so far, as flat arrays over a block, in bits.

    A cell's *share* of a region's LES is its evidence times LES / Σ e. `owner` is the number of the shift with the best
    `share`, or UNASSIGNED, and `evidence` is the cell's under that shift. `pes` is the best LES / |R|.
    """

    owner: np.ndarray
    share: np.ndarray
    evidence: np.ndarray
    pes: np.ndarray

    @classmethod
    def none(cls, cells: int) -> "CellAssignments":
        return cls(np.full(cells, UNASSIGNED, np.int32), *(np.zeros(cells, np.float32) for _ in range(3)))


class _FloodState(NamedTuple):
    """Scratch arrays: each cell's last visitor, and the (t, y, x, flat index) and evidence of the region's cells."""

    visited: np.ndarray
    places: np.ndarray
    evidence: np.ndarray


@kernel
def grow_regions(
    context: MatchContext,
    seeds: np.ndarray,
    shifts: np.ndarray,
    first: int,
    shift_bits: float,
    assignments: CellAssignments,
) -> None:
    """Grow one region from each seed in turn, and record its LES / |R| and its shares in `assignments`.

    Parameters
    ----------
    context : MatchContext
    seeds : (n, 3) ndarray of int32
        Cells of the block, as (t, y, x).
    shifts : (m, 4) ndarray of int32
        Rows of (segment, dt, dy, dx).
    first : int
        Seed i grows under `shifts[first + i]`.
    shift_bits : float
        The cost of a shift: LES = Σ e − `shift_bits`.
    assignments : CellAssignments
        Updated in place, in bits, by each region whose LES is positive. Nothing is returned.

    Examples
    --------
    Four cells cost 12 bits each under the null model and 2 given their match, so LES = 4 · 10 − 8.

    >>> from dask_sbc.composition.shard import SEGMENT
    >>> cells, segments = np.zeros((1, 2, 2, 16), np.uint8), np.array([(0, 0, 0, 1, 2, 2, 0, 0)], SEGMENT)
    >>> shard = Shard(segments, cells.reshape(4, 16), np.zeros(4, np.uint8), tree=None)
    >>> context = match_context(cells, np.full(4, 12, np.float32), np.full((1, 1), 2, np.float32), [shard])
    >>> assignments = CellAssignments.none(4)
    >>> grow_regions(context, np.zeros((1, 3), np.int32), np.zeros((1, 4), np.int32), 0, 8.0, assignments)
    >>> assignments.pes
    array([8., 8., 8., 8.], dtype=float32)
    """
    _, height, width = context.shape
    count = len(assignments.owner)
    flood = _FloodState(np.zeros(count, np.int32), np.empty((count + 1, 4), np.int32), np.empty(count + 1, np.float32))
    for i in range(len(seeds)):
        t, y, x = np.int64(seeds[i, 0]), np.int64(seeds[i, 1]), np.int64(seeds[i, 2])
        seed = (t * height + y) * width + x
        evidence = evidence_under(context, shifts, first + i, t, y, x)
        if evidence * _TAKEOVER_MARGIN <= assignments.evidence[seed]:
            continue
        flood.places[0, 0], flood.places[0, 1], flood.places[0, 2], flood.places[0, 3] = t, y, x, seed
        flood.evidence[0], flood.visited[seed] = evidence, i + 1
        size = _flood_fill(context, shifts, first + i, assignments.share, flood, i + 1)
        total = 0.0
        for member in range(size):
            total += flood.evidence[member]
        les = total - shift_bits
        if les <= 0:
            continue
        scale, saving = np.float32(les / total), np.float32(les / size)
        for member in range(size):
            cell, evidence = np.uint32(flood.places[member, 3]), flood.evidence[member]
            assignments.pes[cell] = max(assignments.pes[cell], saving)
            if evidence * scale > assignments.share[cell]:
                assignments.owner[cell] = first + i
                assignments.share[cell], assignments.evidence[cell] = evidence * scale, evidence


@inner
def _flood_fill(
    context: MatchContext, shifts: np.ndarray, shift: int, share: np.ndarray, flood: _FloodState, stamp: int
) -> int:
    """Grow a region from its first cell while the evidence clearly beats `share`. Return the region's size."""
    depth, height, width = context.shape
    segment = context.segments[shifts[shift, 0]]
    references, components = context.reference_cells[segment.slot], context.reference_components[segment.slot]
    dt, dy, dx = np.int64(shifts[shift, 1]), np.int64(shifts[shift, 2]), np.int64(shifts[shift, 3])
    to_height, to_width = segment.height, segment.width
    origin = segment.offset + (dt * to_height + dy) * to_width + dx
    t0, t1 = max(0, -dt), min(depth, segment.depth - dt)
    y0, y1 = max(0, -dy), min(height, to_height - dy)
    x0, x1 = max(0, -dx), min(width, to_width - dx)
    _, places, found = flood
    size, done = np.uint64(1), np.uint64(0)
    # Breadth first and branch-free: each cell is always written, and kept by advancing the end of the list.
    while done < size:
        end = size
        for member in range(done, size):
            t, y, x, cell = places[member, 0], places[member, 1], places[member, 2], np.int64(places[member, 3])
            end = _visit(flood, stamp, end, t, y, x + 1, cell + (x + 1 < x1))
            end = _visit(flood, stamp, end, t, y, x - 1, cell - (x > x0))
            end = _visit(flood, stamp, end, t, y + 1, x, cell + width * (y + 1 < y1))
            end = _visit(flood, stamp, end, t, y - 1, x, cell - width * (y > y0))
            end = _visit(flood, stamp, end, t + 1, y, x, cell + height * width * (t + 1 < t1))
            end = _visit(flood, stamp, end, t - 1, y, x, cell - height * width * (t > t0))
        done = size
        for new in range(done, end):
            row = origin + (places[new, 0] * to_height + places[new, 1]) * to_width + places[new, 2]
            found[new] = evidence_at(context, np.int64(places[new, 3]), references, components, row)
        for new in range(done, end):
            t, y, x, cell = places[new, 0], places[new, 1], places[new, 2], np.int64(places[new, 3])
            evidence = found[new]
            places[size, 0], places[size, 1], places[size, 2], places[size, 3], found[size] = t, y, x, cell, evidence
            size += np.uint64(evidence * _TAKEOVER_MARGIN > share[np.uint64(cell)])
    return np.int64(size)


@inner
def _visit(flood: _FloodState, stamp: int, end: np.uint64, t: int, y: int, x: int, cell: int) -> np.uint64:
    """Append a cell at `end` unless it has been visited, and return the new end."""
    is_new, flood.visited[np.uint64(cell)] = flood.visited[np.uint64(cell)] != stamp, stamp
    flood.places[end, 0], flood.places[end, 1], flood.places[end, 2], flood.places[end, 3] = t, y, x, cell
    return end + np.uint64(is_new)


@kernel
def nearby_shifts(
    context: MatchContext, seeds: np.ndarray, shifts: np.ndarray, forbidden: np.ndarray, assignments: CellAssignments
) -> np.ndarray:
    """The best local alternative (n, 4) to each seed's shift.

    The candidates are the shifts of nearby cells, and the seed's own shift moved by one cell. The segment is
    UNASSIGNED where none beats the seed's present evidence.
    """
    depth, height, width = context.shape
    better, trial = np.full((len(seeds), 4), UNASSIGNED, np.int32), np.empty((1, 4), np.int32)
    for i in range(len(seeds)):
        t, y, x = np.int64(seeds[i, 0]), np.int64(seeds[i, 1]), np.int64(seeds[i, 2])
        best = assignments.evidence[(t * height + y) * width + x]
        for step_t, step_y, step_x in _NEIGHBOUR_STEPS:
            for reach in (0, 1, 3):
                at_t, at_y, at_x = t + reach * step_t, y + reach * step_y, x + reach * step_x
                if not (0 <= at_t < depth and 0 <= at_y < height and 0 <= at_x < width):
                    continue
                owner = assignments.owner[(at_t * height + at_y) * width + at_x]
                if owner == UNASSIGNED:
                    continue
                nudge = 1 if reach == 0 else 0
                trial[0, 0], trial[0, 1] = shifts[owner, 0], shifts[owner, 1] + nudge * step_t
                trial[0, 2], trial[0, 3] = shifts[owner, 2] + nudge * step_y, shifts[owner, 3] + nudge * step_x
                evidence = evidence_under(context, trial, 0, t, y, x)
                if evidence > best and not in_box(forbidden, trial[0, 0], trial[0, 1], trial[0, 2], trial[0, 3]):
                    best = evidence
                    for column in range(4):
                        better[i, column] = trial[0, column]
    return better
