"""Saving work on cells that do not change during a window.

They are searched only in its first STILL_PERIOD time steps, and those results are carried forward. If the whole window
is still, only those steps are described too, and a window that equals the last one is not searched at all.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.features.descriptor import Descriptor, cell_grid
from dask_sbc.composition.gather import BlockRegions, Composition
from dask_sbc.composition.growth import UNASSIGNED, MatchContext, evidence_under
from dask_sbc.composition.model import Encoder
from dask_sbc.frame_buffer import FrameBuffer
from dask_sbc.imaging.filters import dilate, interleaved_rows
from dask_sbc.jit import kernel

STILL_PERIOD = 4
"""The time steps that are carried forward. One would not do, since irregularity is pooled over time."""


def repeat_period(found: BlockRegions, steps: int) -> BlockRegions:
    """Repeat the regions of a block's first STILL_PERIOD over `steps`. Each repeat maps to the same reference cells."""
    periods, rows = np.divmod(np.arange(steps), STILL_PERIOD)
    owner = found.owner[rows]
    owner += (owner >= 0) * (len(found.shifts) * periods[:, None, None]).astype(owner.dtype)
    shifts = _rewound_shifts(found.shifts, steps)
    return BlockRegions(found.corner, shifts, owner, found.evidence[rows], found.pes[rows], found.remaining[rows])


def repeat_window(composition: Composition) -> Composition:
    """That of the next window, if its cells are the same. Each region maps to the same reference cells."""
    regions, steps = composition.regions.copy(), len(composition.pieces)
    regions["shift"][:, 0] -= steps
    regions["box"][:, 0] += steps
    return composition._replace(regions=regions)


def carry_values(values: np.ndarray, still: np.ndarray) -> np.ndarray:
    """A copy of a map (t, y, x) in which the `still` cells (y, x) repeat their first STILL_PERIOD."""
    return np.where(still, values[np.arange(len(values)) % STILL_PERIOD], values)


def carry_shifts(
    context: MatchContext,
    shifts: np.ndarray,
    still: np.ndarray,
    face_bits: float,
    owner: np.ndarray,
    evidence: np.ndarray,
) -> np.ndarray:
    """Fill in `owner` and the true `evidence` (t, y, x) of still cells after the first period. Return all shifts.

    A region keeps its shift while the reference stays still too. Once that loses more evidence than it saves in faces,
    a new region starts, which maps to the same reference cells as the first period.
    """
    more, (y, x) = _rewound_shifts(shifts, len(owner)), np.nonzero(still)
    _carry(context, more, len(shifts), y, x, np.float32(2 * face_bits / STILL_PERIOD), owner, evidence)
    return more


def _rewound_shifts(shifts: np.ndarray, steps: int) -> np.ndarray:
    """Repeat shifts (..., dt, dy, dx) for each period of `steps`, with dt moved back by the period's start."""
    more = np.tile(shifts, (-(-steps // STILL_PERIOD), 1, 1))
    more[..., -3] -= STILL_PERIOD * np.arange(len(more))[:, None]
    return more.reshape(-1, shifts.shape[1])


@kernel
def _carry(
    context: MatchContext,
    shifts: np.ndarray,
    count: int,
    rows: np.ndarray,
    columns: np.ndarray,
    saved_bits: np.float32,
    owner: np.ndarray,
    evidence: np.ndarray,
) -> None:
    """`shifts` is what `_rewound_shifts` makes of the `count` shifts that were found."""
    present, merit = np.arange(count).astype(np.int32), np.empty(count)
    for first in range(STILL_PERIOD, len(owner), STILL_PERIOD):
        merit[:] = 0
        for is_retry in (False, True):
            for t in range(first, min(first + STILL_PERIOD, len(owner))):
                for i in range(len(rows)):
                    y, x = rows[i], columns[i]
                    own = owner[t - first, y, x]
                    if own == UNASSIGNED or (is_retry and merit[own] >= 0):
                        continue
                    if is_retry:
                        present[own] = own + count * (first // STILL_PERIOD)
                    found = evidence_under(context, shifts, present[own], t, y, x)
                    owner[t, y, x], evidence[t, y, x] = present[own], found
                    if not is_retry:
                        merit[own] += found + saved_bits - evidence[t - first, y, x]


_PATCH = 8
_TOLERANCE, _MIN_NOISE, _MAX_NOISE = 0.07, 1.0, 3.0  # of the picture's mean deviation, and within these grey levels
_MAX_PIXEL_CHANGE = 48  # A patch's mean hides fine stripes that slide, and a lamp that changes colour.
_MAX_MOVING_SHARE = 0.25
"""In a busier window, carrying would save no time."""


def still_cells(frames: Iterable[np.ndarray], stride: int) -> np.ndarray:
    """A mask (y, x) of the cells in and around which all frames are within noise of the first.

    If too few are, the mask is empty.
    """
    rows = map(interleaved_rows, frames)
    first = next(rows)
    (height, width), level = (len(first), first.shape[1] // 3), np.iinfo(first.dtype).max // 255
    sums, peaks = np.zeros((2, -(-height // _PATCH), -(-width // _PATCH)), np.int32)
    _track_changes(np.zeros_like(first), first, sums, peaks)
    pixels = 3 * min(_PATCH, height) * min(_PATCH, width)
    limit = np.clip(
        _TOLERANCE * np.abs(sums - sums.mean()).mean(), _MIN_NOISE * level * pixels, _MAX_NOISE * level * pixels
    )
    sums[:] = peaks[:] = 0
    for later in rows:
        _track_changes(first, later, sums, peaks)
        if np.count_nonzero(sums > limit) > _MAX_MOVING_SHARE / 2 * sums.size:  # dilation would double that
            return np.zeros(cell_grid((height, width), stride), np.bool_)
    # A cell's receptive field reaches about one patch beyond its own.
    moving = dilate((sums > limit) | (peaks > _MAX_PIXEL_CHANGE * level))
    moving |= moving.mean() > _MAX_MOVING_SHARE
    y, x = (np.arange(cells) * stride // _PATCH for cells in cell_grid((height, width), stride))
    return np.asarray(~moving[y[:, None], x])


class WindowCells(NamedTuple):
    """A window's descriptors (t, y, x, dimensions), and a mask (y, x) of the cells that are `still`, if any are.

    If all are, they repeat their first STILL_PERIOD. Then the window may also be the same as the one before: it
    `repeats`.
    """

    cells: np.ndarray
    still: np.ndarray | None = None
    repeats: bool = False

    @property
    def is_at_rest(self) -> bool:
        return self.still is not None and bool(self.still.all())


def describe_windows(
    descriptor: Descriptor,
    encoder: Encoder,
    frames: FrameBuffer,
    edges: Sequence[int],
    start: int,
    holder: Callable[[range], int | None] = lambda steps: None,
) -> list[WindowCells]:
    """The windows between the time steps `edges` of an item, from the edge `start` on. A short one has no still cells.

    A window for whose steps `holder` returns a number is wholly still, and has the cells of the window before if that
    had the same number. The earlier edges serve to find those cells.
    """
    per_step, halo = descriptor.frames_per_step, descriptor.halo

    def frames_of(steps: range) -> Iterator[np.ndarray]:
        return frames.between(steps.start * per_step - halo, steps.stop * per_step + halo)

    def described(steps: range) -> Iterator[np.ndarray]:
        lead = min(halo, steps.start * per_step)
        return map(encoder.encode, descriptor.describe(frames_of(steps), lead, len(steps)))

    windows, period, running = list[WindowCells](), np.zeros(0), None
    held: int | None = None
    for steps in (range(*pair) for pair in pairwise(edges)):
        before, held, still = held, holder(steps), None
        if len(steps) < 2 * STILL_PERIOD:
            held = None
        elif held is None and steps.start >= start:
            still = still_cells(frames_of(steps), descriptor.stride)
        follows = held is not None and held == before
        if is_at_rest := held is not None or (still is not None and still.all()):
            period, running = period if follows else np.stack(list(described(steps[:STILL_PERIOD]))), None
        if follows and windows and len(windows[-1].cells) == len(steps):
            windows.append(windows[-1]._replace(repeats=True))
        elif is_at_rest and steps.start >= start:
            windows.append(WindowCells(period[np.arange(len(steps)) % STILL_PERIOD], np.ones(period.shape[1:3], bool)))
        elif steps.start >= start:
            running, cells = running or described(range(steps.start, edges[-1])), []
            for step in steps:
                cells.append(next(running))
                frames.drop_before(step * per_step - halo)
            windows.append(WindowCells(np.stack(cells), still if still is not None and still.any() else None))
        frames.drop_before(steps.stop * per_step - halo)
    return windows


@kernel
def _track_changes(first: np.ndarray, later: np.ndarray, sums: np.ndarray, peaks: np.ndarray) -> None:
    """Update each patch's largest change of its sum (`sums`) and of any value (`peaks`) from two frames.

    The frames are `interleaved_rows`. The last patches overlap their neighbours.
    """
    height, width = first.shape
    down, across = min(_PATCH, height), min(3 * _PATCH, width)
    totals, most = np.empty(width, np.int32), np.empty(width, np.int32)
    for y in range(len(sums)):
        totals[:] = most[:] = 0
        top = min(y * down, height - down)
        for row in range(top, top + down):
            before, after = first[row], later[row]
            for i in range(width):
                change = np.int32(np.int32(after[i]) - np.int32(before[i]))
                totals[i], most[i] = totals[i] + change, max(most[i], np.int32(abs(change)))
        for x in range(sums.shape[1]):
            left, total, peak = np.uint64(min(x * across, width - across)), np.int32(0), peaks[y, x]
            for i in range(left, left + np.uint64(across)):
                total, peak = np.int32(total + totals[i]), max(peak, most[i])
            sums[y, x], peaks[y, x] = max(sums[y, x], abs(total)), peak
