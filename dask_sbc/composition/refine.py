"""Refining regions by moving their borders and merging them, so that their outlines cost fewer bits.

Both moves raise Σ (LES − length), with length estimated as a price for each face and one for each region.
`gather` computes the exact lengths afterwards, so no bound rests on that estimate.
"""

from typing import NamedTuple

import numpy as np

from dask_sbc.composition.growth import UNASSIGNED, MatchContext, evidence_under
from dask_sbc.jit import inner, kernel

_SWEEPS = 3
_MERGE_CANDIDATES = 3  # how many neighbouring shifts a region is tried under
_LARGEST_MERGED = 1024  # a larger region's outline is too small a share of it for a merger to pay
_MAX_EVIDENCE_GAIN = 5.0  # bits. Growth gave each cell about its best shift, so another seldom offers this much more.
_OUTSIDE = -2


class RegionCosts(NamedTuple):
    """An estimate of a region's cost: bits for each face, and for its shift and position.

    A cell has six faces if the block is `temporal`, else four.
    """

    face: float
    region: float
    temporal: bool


class _PaddedBlock(NamedTuple):
    """The block as flat arrays, padded by one cell so that the kernels need no bounds checks.

    `pending` marks the border cells that are yet to be examined. `row` and `frame` are the strides of y and t.
    """

    owner: np.ndarray
    evidence: np.ndarray
    pending: np.ndarray
    row: int
    frame: int


def refine(
    context: MatchContext, shifts: np.ndarray, owner: np.ndarray, evidence: np.ndarray, costs: RegionCosts
) -> None:
    """Reassign cells in place. `owner` and `evidence` are (t, y, x), and `shifts` (n, 4) has no repeats.

    Video has far more cells than a picture, so it gets one round in place of two, and skips unpromising moves.
    """
    owners, evidences = np.pad(owner, 1, constant_values=_OUTSIDE), np.pad(evidence, 1)
    pending = np.zeros(owners.size, np.bool_)
    grid = _PaddedBlock(owners.ravel(), evidences.ravel(), pending, owners.shape[2], owners[0].size)
    for side in 1, grid.row, grid.frame:
        differs = grid.owner[side:] != grid.owner[:-side]
        pending[side:] |= differs
        pending[:-side] |= differs
    for move in (_move_borders, _merge_regions) if costs.temporal else (_merge_regions, _move_borders) * 2:
        move(context, shifts, grid, costs)
    owner[...], evidence[...] = np.maximum(owners[1:-1, 1:-1, 1:-1], UNASSIGNED), evidences[1:-1, 1:-1, 1:-1]


@inner
def _neighbour_offsets(grid: _PaddedBlock) -> tuple[int, ...]:
    return 1, -1, grid.row, -grid.row, grid.frame, -grid.frame


@inner
def _evidence_of(context: MatchContext, shifts: np.ndarray, shift: int, grid: _PaddedBlock, cell: int) -> np.float32:
    t, within = divmod(np.uint32(cell), np.uint32(grid.frame))
    y, x = divmod(within, np.uint32(grid.row))
    return evidence_under(context, shifts, shift, np.int64(t) - 1, np.int64(y) - 1, np.int64(x) - 1)


@inner
def _reassign(grid: _PaddedBlock, cell: int, shift: int, evidence: np.float32) -> None:
    grid.owner[np.uint64(cell)], grid.evidence[np.uint64(cell)], grid.pending[np.uint64(cell)] = shift, evidence, True
    for side in _neighbour_offsets(grid):
        grid.pending[np.uint64(cell + side)] = True


@kernel
def _move_borders(context: MatchContext, shifts: np.ndarray, grid: _PaddedBlock, costs: RegionCosts) -> None:
    """Move single cells to a neighbour's shift, or out of all regions, where that saves bits."""
    owner, pending = grid.owner, grid.pending
    around, max_gain = np.empty(6, np.int32), _MAX_EVIDENCE_GAIN if costs.temporal else np.inf
    faces_per_cell = 6 if costs.temporal else 4
    for _ in range(_SWEEPS):
        for cell in range(len(owner)):
            if not pending[cell] or owner[cell] == _OUTSIDE:
                continue
            own, agreeing = owner[cell], 0
            for number, side in enumerate(_neighbour_offsets(grid)):
                around[number] = owner[np.uint64(cell + side)]
                agreeing += around[number] == own
            if agreeing < faces_per_cell:
                # A neighbour under the same shift saves two faces: one of each cell.
                best, best_evidence = own, grid.evidence[cell]
                best_value = best_evidence + costs.face * (2 * agreeing - faces_per_cell)
                if own == UNASSIGNED or best_value < 0:
                    best, best_evidence, best_value = np.int32(UNASSIGNED), np.float32(0), 0.0
                is_settled = best_evidence + max_gain + costs.face * (faces_per_cell - 2 * agreeing) < best_value
                for number in range(0 if is_settled else faces_per_cell):
                    candidate, agreeing = around[number], 0
                    if candidate < 0 or candidate == own:
                        continue
                    for other in range(6):
                        agreeing += around[other] == candidate
                        around[other] = _OUTSIDE if around[other] == candidate else around[other]
                    faces = costs.face * (2 * agreeing - faces_per_cell)
                    if best_evidence + max_gain + faces >= best_value:
                        offer = _evidence_of(context, shifts, candidate, grid, cell)
                        if offer + faces > best_value:
                            best, best_evidence, best_value = candidate, offer, offer + faces
                if best != own:
                    _reassign(grid, cell, best, best_evidence)
            pending[cell] = False


@inner
def _collect_region(grid: _PaddedBlock, start: int, visited: np.ndarray, members: np.ndarray) -> int:
    """Fill `members` with the connected region of the cell `start`, and return its size.

    Return 0 if it is too large to merge, or reaches cells that an earlier call visited. So the remainder of a large
    region is skipped at once.
    """
    own, size, done = grid.owner[start], np.uint64(1), np.uint64(0)
    members[0], visited[start] = start, start
    while done < size and size <= _LARGEST_MERGED:
        for side in _neighbour_offsets(grid):
            cell = np.uint64(members[done] + side)
            if grid.owner[cell] == own:
                if visited[cell] == 0:
                    members[size], visited[cell] = cell, start
                    size += np.uint64(1)
                elif visited[cell] != start:
                    return 0
        done += np.uint64(1)
    return np.int64(size) if size <= _LARGEST_MERGED else 0


@kernel
def _merge_regions(context: MatchContext, shifts: np.ndarray, grid: _PaddedBlock, costs: RegionCosts) -> None:
    """Move whole regions to a neighbour's shift where that saves bits."""
    owner, row, frame = grid.owner, np.uint64(grid.row), np.uint64(grid.frame)
    visited, members = np.zeros(len(owner), np.int32), np.empty(len(owner), np.int32)
    faces_per_cell = 6 if costs.temporal else 4
    shared, candidates = np.zeros(len(shifts), np.int64), np.empty(len(shifts), np.int32)
    for start in range(len(owner)):
        own = owner[start]
        if own < 0 or visited[start]:
            continue
        at = np.uint64(start)
        # Every earlier cell has been visited.
        if (owner[at - np.uint64(1)] == own) | (owner[at - row] == own) | (owner[at - frame] == own):
            visited[at] = start
            continue
        size = _collect_region(grid, start, visited, members)
        if size == 0:
            continue
        candidate_count, faces, total = 0, size * faces_per_cell, 0.0
        for i in range(size):
            total += grid.evidence[np.uint64(members[i])]
            for side in _neighbour_offsets(grid):
                other = owner[np.uint64(members[i] + side)]
                faces -= other == own
                if other >= 0 and other != own:
                    if shared[other] == 0:
                        candidates[candidate_count] = other
                        candidate_count += 1
                    shared[other] += 1

        best, best_value = own, max(0.0, total - costs.region - costs.face * faces)
        for _ in range(min(_MERGE_CANDIDATES, candidate_count)):
            candidate = candidates[0]
            for i in range(candidate_count):
                if shared[candidates[i]] > shared[candidate]:
                    candidate = candidates[i]
            value = total + costs.face * (2 * shared[candidate] - faces)
            for i in range(size):
                offer = _evidence_of(context, shifts, candidate, grid, members[i])
                value += offer - grid.evidence[np.uint64(members[i])]
                if value <= best_value - costs.region:  # the remaining cells are unlikely to make that up
                    break
            shared[candidate] = 0
            if value > best_value:
                best, best_value = candidate, value
        for i in range(candidate_count):
            shared[candidates[i]] = 0
        if best != own:
            for i in range(size):
                _reassign(grid, members[i], best, _evidence_of(context, shifts, best, grid, members[i]))
