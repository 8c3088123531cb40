"""Carrying the regions of still cells forward in time, with the evidence that they truly have there."""

import numpy as np

from dask_sbc.composition.gather import BlockRegions, Composition
from dask_sbc.composition.growth import UNASSIGNED, MatchContext, evidence_under
from dask_sbc.jit import kernel


def carry_regions(
    context: MatchContext, shifts: np.ndarray, face_bits: float, owner: np.ndarray, evidence: np.ndarray
) -> np.ndarray:
    """Fill in `owner` and `evidence` (t, y, x) of cells that repeat the context's time steps. Return all shifts.

    A region keeps its shift while the reference stays still too. Once that loses more evidence than it saves in faces,
    a new region starts, which maps to the same reference cells as the first period.
    """
    period = context.shape[0]
    _carry(context, shifts, np.float32(2 * face_bits / period), owner, evidence)
    rewound = np.tile(shifts, (-(-len(owner) // period), 1, 1))
    rewound[..., 1] -= period * np.arange(len(rewound))[:, None]
    return rewound.reshape(-1, shifts.shape[1])


@kernel
def _carry(
    context: MatchContext, shifts: np.ndarray, saved_bits: np.float32, owner: np.ndarray, evidence: np.ndarray
) -> None:
    (period, height, width), ahead = context.shape, shifts.copy()
    present, merit = np.arange(len(shifts)), np.empty(len(shifts))
    for first in range(period, len(owner), period):
        ahead[:, 1] += period
        merit[:] = 0
        for t, y, x in np.ndindex((min(period, len(owner) - first), height, width)):
            own = owner[t, y, x]
            if own != UNASSIGNED:
                evidence[first + t, y, x] = evidence_under(context, ahead, own, t, y, x)
                merit[own] += evidence[first + t, y, x] + saved_bits - evidence[t, y, x]
        for lost in np.flatnonzero(merit < 0):
            ahead[lost, 1], present[lost] = shifts[lost, 1], lost + len(shifts) * (first // period)
        for t, y, x in np.ndindex((min(period, len(owner) - first), height, width)):
            own = owner[t, y, x]
            if own != UNASSIGNED:
                owner[first + t, y, x] = present[own]
                evidence[first + t, y, x] = evidence[t if merit[own] < 0 else first + t, y, x]


def delayed(found: BlockRegions, steps: int) -> BlockRegions:
    """The regions of the same cells so many time steps later. Each maps to the same reference cells."""
    return found._replace(shifts=found.shifts - (0, 0, steps, 0, 0))


def repeat_window(composition: Composition) -> Composition:
    """That of the next window, if its cells are the same. Each region maps to the same reference cells."""
    regions, steps = composition.regions.copy(), len(composition.pieces)
    regions["shift"][:, 0] -= steps
    regions["box"][:, 0] += steps
    return composition._replace(regions=regions)


def overlaid(below: BlockRegions, above: BlockRegions) -> BlockRegions:
    """The regions of a block, with those of a box within it in their place."""
    above = above._replace(owner=np.where(above.owner == UNASSIGNED, UNASSIGNED, above.owner + len(below.shifts)))
    box = above._replace(corner=tuple(np.subtract(above.corner, below.corner))).area
    maps = {name: getattr(below, name).copy() for name in ("owner", "evidence", "pes", "remaining")}
    for name, values in maps.items():
        values[box] = getattr(above, name)
    return below._replace(shifts=np.concatenate([below.shifts, above.shifts]), **maps)
