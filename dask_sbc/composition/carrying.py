"""Still cells are searched in a window's first few time steps, and then keep what was found for them."""

import numpy as np

from dask_sbc.composition.gather import BlockFindings
from dask_sbc.composition.growth import NOBODY, Pairing, evidence_under
from dask_sbc.jit import kernel

PERIOD = 4
"""The time steps that are carried forward. One would not do, since irregularity is pooled over time."""


def repeated(found: BlockFindings, steps: int) -> BlockFindings:
    """The findings of a block's first PERIOD, for so many `steps` that repeat it. They borrow the same cells again."""
    turns, rows = np.divmod(np.arange(steps), PERIOD)
    owner = found.owner[rows]
    owner += (owner >= 0) * (len(found.shifts) * turns[:, None, None]).astype(owner.dtype)
    shifts = _going_back(found.shifts, steps)
    return BlockFindings(found.corner, shifts, owner, found.evidence[rows], found.pes[rows], found.remaining[rows])


def carry_values(values: np.ndarray, still: np.ndarray) -> np.ndarray:
    """A map (t, y, x) whose first PERIOD recurs at the cells (y, x) that are `still`."""
    return np.where(still, values[np.arange(len(values)) % PERIOD], values)


def carry_shifts(
    pairing: Pairing, shifts: np.ndarray, still: np.ndarray, face_bits: float, owner: np.ndarray, evidence: np.ndarray
) -> np.ndarray:
    """Fill in the `owner` and the true `evidence` (t, y, x) of still cells after the first PERIOD. Return all shifts.

    A region goes on under its shift while the reference stays still too. If that loses more than the faces that it
    spares, the region starts again from the cells that it first borrowed.
    """
    more, (y, x) = _going_back(shifts, len(owner)), np.nonzero(still)
    _carry(pairing, more, len(shifts), y, x, np.float32(2 * face_bits / PERIOD), owner, evidence)
    return more


def _going_back(shifts: np.ndarray, steps: int) -> np.ndarray:
    """Shifts that end in (dt, dy, dx), once for each PERIOD of so many steps, such that all lead to the same cells."""
    more = np.tile(shifts, (-(-steps // PERIOD), 1, 1))
    more[..., -3] -= PERIOD * np.arange(len(more))[:, None]
    return more.reshape(-1, shifts.shape[1])


@kernel
def _carry(
    pairing: Pairing,
    shifts: np.ndarray,
    count: int,
    rows: np.ndarray,
    columns: np.ndarray,
    spared: np.float32,
    owner: np.ndarray,
    evidence: np.ndarray,
) -> None:
    """`shifts` are the `count` that were found, `_going_back`."""
    present, merit = np.arange(count).astype(np.int32), np.empty(count)
    for first in range(PERIOD, len(owner), PERIOD):
        merit[:] = 0
        for is_retry in (False, True):
            for t in range(first, min(first + PERIOD, len(owner))):
                for i in range(len(rows)):
                    y, x = rows[i], columns[i]
                    own = owner[t - first, y, x]
                    if own == NOBODY or (is_retry and merit[own] >= 0):
                        continue
                    if is_retry:
                        present[own] = own + count * (first // PERIOD)
                    found = evidence_under(pairing, shifts, present[own], t, y, x)
                    owner[t, y, x], evidence[t, y, x] = present[own], found
                    if not is_retry:
                        merit[own] += found + spared - evidence[t - first, y, x]
