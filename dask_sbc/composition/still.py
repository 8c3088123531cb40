"""Saving work on cells that do not change.

A few time steps, a `StillPeriod`, are described and searched once. In that window and the next ones, each cell that
stays as it was keeps their descriptors, evidence and region. Only the others are described and searched.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from dask_sbc.composition.features.descriptor import Descriptor, cell_grid
from dask_sbc.composition.gather import BlockRegions
from dask_sbc.composition.model import Encoder
from dask_sbc.frame_buffer import FrameBuffer
from dask_sbc.imaging.filters import dilate, interleaved_rows
from dask_sbc.jit import kernel
from dask_sbc.shapes.grid import bounding_box

STILL_PERIOD = 4
"""The time steps that are carried forward. One would not do, since irregularity is pooled over time."""
_PATCH = 8
_TOLERANCE, _MIN_NOISE, _MAX_NOISE = 0.07, 1.0, 3.0  # of the picture's mean deviation, and within these grey levels
_MAX_PIXEL_CHANGE = 48  # A patch's mean hides fine stripes that slide, and a lamp that changes colour.
_MAX_MOVING_SHARE = 0.25
"""In a busier window, carrying would save little time."""


class StillPeriod(NamedTuple):
    """The `cells` of the STILL_PERIOD from time step `start` on, its first `frame`, and which cells (y, x) are `still`.

    `found` keeps what has been searched of it, for the windows that share it.
    """

    start: int
    cells: np.ndarray
    frame: np.ndarray
    still: np.ndarray
    found: dict[Any, BlockRegions]

    def repeated(self, steps: int) -> np.ndarray:
        return self.cells[np.arange(steps) % STILL_PERIOD]


class Window(NamedTuple):
    """The descriptors (t, y, x, dimensions) of an item from time step `start` on.

    The cells (y, x) that are `still` repeat those of the `period`. If all are, the window may also be the same as the
    one before: it `repeats`. `scores` is passed through to the detection.
    """

    cells: np.ndarray
    start: int
    period: StillPeriod | None = None
    still: np.ndarray = np.zeros((1, 1), np.bool_)
    repeats: bool = False
    scores: Any = None

    @property
    def steps(self) -> range:
        return range(self.start, self.start + len(self.cells))


def windows_of(cells: np.ndarray, edges: Sequence[int]) -> list[Window]:
    """Cut the cells between the time steps `edges` into windows in which none is taken to be still."""
    return [Window(cells[start - edges[0] : stop - edges[0]], start) for start, stop in pairwise(edges)]


def describe_windows(
    descriptor: Descriptor,
    encoder: Encoder,
    frames: FrameBuffer,
    edges: Sequence[int],
    start: int,
    holder: Callable[[range], int | None],
    stretch_start: Callable[[int], int],
) -> list[Window]:
    """The windows between the time steps `edges` of an item, from the edge `start` on. A short one has no still cells.

    A window for whose steps `holder` returns a number is wholly still, and has the period of the window before if that
    had the same number. No period is kept from before the `stretch_start` of a window. The earlier edges serve to
    find the period, so they must reach back to that.
    """
    per_step, halo = descriptor.frames_per_step, descriptor.halo

    def frames_of(steps: range) -> Iterator[np.ndarray]:
        return frames.between(steps.start * per_step - halo, steps.stop * per_step + halo)

    def described(steps: range, area: tuple[slice, ...] = np.s_[:, :]) -> np.ndarray:
        features = descriptor.describe(frames_of(steps), min(halo, steps.start * per_step), len(steps), area)
        return np.stack(list(map(encoder.encode, features)))

    def carried(
        steps: range, period: StillPeriod | None, is_held: bool, follows: bool
    ) -> tuple[StillPeriod | None, np.ndarray]:
        """The period, or else a new one if that saves work, and the cells that it stands for."""
        if len(steps) < 2 * STILL_PERIOD:
            return None, np.zeros(0, np.bool_)
        if period and period.start < stretch_start(steps.start):
            period = None
        if period and not is_held:
            if (still := still_cells(chain([period.frame], frames_of(steps)), descriptor.stride, period.still)).any():
                return period, still
        elif period and follows:
            return period, period.still
        frame = next(frames_of(steps))
        still = still_cells([frame] if is_held else frames_of(steps), descriptor.stride)
        period = StillPeriod(steps.start, described(steps[:STILL_PERIOD]), frame, still, {}) if still.any() else None
        return period, still

    def window(steps: range, period: StillPeriod | None, still: np.ndarray, last: Window | None) -> Window:
        if period is None:
            return Window(described(steps), steps.start)
        if last and last.period is period and len(last.cells) == len(steps) and (last.still & still).all():
            return last._replace(start=steps.start, repeats=True)
        cells = period.repeated(len(steps))
        if not still.all():
            box = bounding_box(~still)
            np.copyto(cells[:, *box], described(steps, box), where=~still[*box, None])
        return Window(cells, steps.start, period, still)

    windows: list[Window] = []
    period = last_holder = None
    for steps in starmap(range, pairwise(edges)):
        held_by = holder(steps)
        period, still = carried(steps, period, held_by is not None, held_by == last_holder)
        last_holder = held_by
        if steps.start >= start:
            windows.append(window(steps, period, still, windows[-1] if windows else None))
        frames.drop_before(steps.stop * per_step - halo)
    return windows


def still_cells(frames: Iterable[np.ndarray], stride: int, among: np.ndarray | bool = True) -> np.ndarray:
    """A mask (y, x) of the cells, `among` some, in and around which all frames are within noise of the first.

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
    y, x = (np.arange(cells) * stride // _PATCH for cells in cell_grid((height, width), stride))
    still = ~moving[y[:, None], x] & among
    return np.asarray(still & (still.mean() >= 1 - _MAX_MOVING_SHARE))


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
