"""Turning each cell's best shift into regions that are worth their outlines.

Both moves raise Σ (LES − length), with length taken as a price for each face and one for each region.
The gather prices the result exactly, so no bound rests on that estimate.
"""

from typing import NamedTuple

import numpy as np

from dask_sbc.composition.evidence import Pairing, evidence_under
from dask_sbc.composition.growth import NOBODY, STEPS
from dask_sbc.jit import inner, kernel

_SWEEPS = 3
_RIVALS = 3  # how many of a region's neighbours may bid for it
_OUTSIDE = -2


class Prices(NamedTuple):
    """Bits for a face of an outline and for a region's shift and position, and a cell's count of faces."""

    face: float
    region: float
    faces_per_cell: int


def tidy(pairing: Pairing, shifts: np.ndarray, owner: np.ndarray, evidence: np.ndarray, prices: Prices) -> None:
    """Reassign cells in place. `owner` and `evidence` are (t, y, x), and no shift is listed twice."""
    # A border of cells that nobody can own spares the kernels their bounds checks.
    padded, inside = np.pad(owner, 1, constant_values=_OUTSIDE), (slice(1, -1),) * 3
    unsettled = np.ones(padded.shape, np.bool_)
    for _ in range(2):
        _move_borders(pairing, shifts, padded, evidence, unsettled, prices)
        _merge_regions(pairing, shifts, padded, evidence, unsettled, prices)
    _move_borders(pairing, shifts, padded, evidence, unsettled, prices)
    owner[...] = padded[inside]


@inner
def _unsettle(unsettled: np.ndarray, t: int, y: int, x: int) -> None:
    unsettled[t + 1, y + 1, x + 1] = True
    for step_t, step_y, step_x in STEPS:
        unsettled[t + 1 + step_t, y + 1 + step_y, x + 1 + step_x] = True


@kernel
def _move_borders(
    pairing: Pairing, shifts: np.ndarray, owner: np.ndarray, evidence: np.ndarray, unsettled: np.ndarray, prices: Prices
) -> None:
    """Give single cells to a neighbour's shift, or to nobody, where that saves bits."""
    depth, height, width = pairing.shape
    around = np.empty(6, np.int32)
    for _ in range(_SWEEPS):
        for t in range(depth):
            for y in range(height):
                for x in range(width):
                    if not unsettled[t + 1, y + 1, x + 1]:
                        continue
                    own, agreeing = owner[t + 1, y + 1, x + 1], 0
                    for side, (step_t, step_y, step_x) in enumerate(STEPS):
                        around[side] = owner[t + 1 + step_t, y + 1 + step_y, x + 1 + step_x]
                        agreeing += around[side] == own
                    # A face shared with the same shift spares both cells their side of it.
                    value = evidence[t, y, x] + prices.face * (2 * agreeing - prices.faces_per_cell)
                    best, best_evidence, best_value = own, evidence[t, y, x], value
                    if own == NOBODY or value < 0:
                        best, best_evidence, best_value = np.int32(NOBODY), np.float32(0), 0.0
                    for side in range(prices.faces_per_cell):
                        rival, agreeing = around[side], 1
                        if rival < 0 or rival == own:
                            continue
                        for later in range(side + 1, prices.faces_per_cell):
                            if around[later] == rival:
                                around[later], agreeing = _OUTSIDE, agreeing + 1
                        offer = evidence_under(pairing, shifts, rival, t, y, x)
                        value = offer + prices.face * (2 * agreeing - prices.faces_per_cell)
                        if value > best_value:
                            best, best_evidence, best_value = rival, offer, value
                    if best != own:
                        owner[t + 1, y + 1, x + 1], evidence[t, y, x] = best, best_evidence
                        _unsettle(unsettled, t, y, x)
                    unsettled[t + 1, y + 1, x + 1] = False


@kernel
def _merge_regions(
    pairing: Pairing, shifts: np.ndarray, owner: np.ndarray, evidence: np.ndarray, unsettled: np.ndarray, prices: Prices
) -> None:
    """Hand whole regions to a neighbour's shift where that saves bits."""
    _, height, width = pairing.shape
    visited = np.zeros(owner.shape, np.int32)
    members = np.empty((evidence.size, 3), np.int64)
    shared, rivals = np.zeros(len(shifts), np.int64), np.empty(len(shifts), np.int32)
    stamp = 0
    for start in range(evidence.size):
        t, y, x = start // (height * width), start // width % height, start % width
        own = owner[t + 1, y + 1, x + 1]
        if own == NOBODY or visited[t + 1, y + 1, x + 1]:
            continue
        stamp += 1
        members[0, 0], members[0, 1], members[0, 2], visited[t + 1, y + 1, x + 1] = t, y, x, stamp
        size, done, rival_count, faces, total = 1, 0, 0, 0, 0.0
        while done < size:
            total += evidence[members[done, 0], members[done, 1], members[done, 2]]
            faces += prices.faces_per_cell
            for step_t, step_y, step_x in STEPS:
                t, y, x = members[done, 0] + step_t, members[done, 1] + step_y, members[done, 2] + step_x
                other = owner[t + 1, y + 1, x + 1]
                if other == own:
                    faces -= 1
                    if visited[t + 1, y + 1, x + 1] != stamp:
                        members[size, 0], members[size, 1], members[size, 2] = t, y, x
                        visited[t + 1, y + 1, x + 1] = stamp
                        size += 1
                elif other >= 0:
                    if shared[other] == 0:
                        rivals[rival_count] = other
                        rival_count += 1
                    shared[other] += 1
            done += 1

        best, best_value = own, max(0.0, total - prices.region - prices.face * faces)
        for _ in range(min(_RIVALS, rival_count)):
            rival = rivals[0]
            for i in range(rival_count):
                if shared[rivals[i]] > shared[rival]:
                    rival = rivals[i]
            value = prices.face * (2 * shared[rival] - faces)
            for i in range(size):
                value += evidence_under(pairing, shifts, rival, members[i, 0], members[i, 1], members[i, 2])
            shared[rival] = 0
            if value > best_value:
                best, best_value = rival, value
        for i in range(rival_count):
            shared[rivals[i]] = 0
        if best != own:
            for i in range(size):
                t, y, x = members[i, 0], members[i, 1], members[i, 2]
                owner[t + 1, y + 1, x + 1], evidence[t, y, x] = best, evidence_under(pairing, shifts, best, t, y, x)
                _unsettle(unsettled, t, y, x)
