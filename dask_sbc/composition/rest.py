"""Which cells are still throughout a window. If all are, its first few time steps are described, and stand for it."""

from collections.abc import Iterable, Iterator
from itertools import count, islice, pairwise

import numpy as np
from scipy import ndimage

from dask_sbc.composition.carrying import PERIOD
from dask_sbc.composition.features.descriptor import Descriptor, cell_grid
from dask_sbc.composition.model import Encoder
from dask_sbc.imaging.filters import rows_of
from dask_sbc.jit import kernel

_SIDE = 8
_TOLERANCE, _LEAST, _MOST = 0.07, 1.0, 3.0  # of the picture's mean deviation, and within these grey levels
_MOST_OF_A_PIXEL = 48  # A patch's mean hides fine stripes that slide, and a lamp that changes colour.
_MOST_STIRRED = 0.25
"""In a busier window, carrying would save no time."""


def still_cells(frames: Iterable[np.ndarray], stride: int) -> np.ndarray:
    """The cells (y, x) in and around which every frame is within noise of the first, if most are. Or else none."""
    rows = map(rows_of, frames)
    first = next(rows)
    (height, width), level = (len(first), first.shape[1] // 3), np.iinfo(first.dtype).max // 255
    sums, peaks = np.zeros((2, -(-height // _SIDE), -(-width // _SIDE)), np.int32)
    _note_changes(np.zeros_like(first), first, sums, peaks)
    pixels = 3 * min(_SIDE, height) * min(_SIDE, width)
    limit = np.clip(_TOLERANCE * np.abs(sums - sums.mean()).mean(), _LEAST * level * pixels, _MOST * level * pixels)
    sums[:] = peaks[:] = 0
    for later in rows:
        _note_changes(first, later, sums, peaks)
        if np.count_nonzero(sums > limit) > _MOST_STIRRED / 2 * sums.size:  # their surroundings would double that
            return np.zeros(cell_grid((height, width), stride), np.bool_)
    # A cell's descriptor feels about one patch beyond its own.
    stirred = ndimage.maximum_filter((sums > limit) | (peaks > _MOST_OF_A_PIXEL * level), 3)
    stirred |= stirred.mean() > _MOST_STIRRED
    y, x = (np.arange(cells) * stride // _SIDE for cells in cell_grid((height, width), stride))
    return np.asarray(~stirred[y[:, None], x])


def describe_windows(
    descriptor: Descriptor, encoder: Encoder, frames: Iterable[np.ndarray], lead: int, edges: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The cells of the windows between the time steps `edges`, and which of them (t, y, x) are still.

    The first edge is 0, and follows `lead` frames. No cell of a short window counts as still.
    """
    held, per_step, halo = _Held(frames), descriptor.frames_per_step, descriptor.halo

    def first_frame(step: int) -> int:
        return max(0, lead + step * per_step - halo)

    def described(start: int, stop: int) -> Iterator[np.ndarray]:
        first = first_frame(start)
        return map(
            encoder.encode, descriptor.describe(held.since(first), lead + start * per_step - first, stop - start)
        )

    shape, running = (edges[-1], *cell_grid(next(held.since(0)).shape[:2], descriptor.stride)), None
    cells, still = np.empty((*shape, descriptor.dimensions), np.uint8), np.zeros(shape, np.bool_)
    for start, stop in pairwise(edges):
        if stop - start >= 2 * PERIOD:
            own = islice(held.since(first_frame(start)), lead + stop * per_step + halo - first_frame(start))
            still[start:stop] = still_cells(own, descriptor.stride)
        if still[start].all():
            for step, some in enumerate(described(start, start + PERIOD), start):
                cells[step:stop:PERIOD], running = some, None
            held.drop_before(first_frame(stop))
        else:
            running = running or described(start, edges[-1])
            for step in range(start, stop):
                cells[step] = next(running)
                held.drop_before(first_frame(step + 1))
    return cells, still


class _Held:
    """Numbered frames, which several readers can go through until they are dropped."""

    def __init__(self, frames: Iterable[np.ndarray]) -> None:
        self._coming, self._frames = enumerate(frames), dict[int, np.ndarray]()

    def since(self, first: int) -> Iterator[np.ndarray]:
        for number in count(first):
            while number not in self._frames:
                if (arrival := next(self._coming, None)) is None:
                    return
                self._frames[arrival[0]] = arrival[1]
            yield self._frames[number]

    def drop_before(self, first: int) -> None:
        self._frames = {number: frame for number, frame in self._frames.items() if number >= first}


@kernel
def _note_changes(first: np.ndarray, later: np.ndarray, sums: np.ndarray, peaks: np.ndarray) -> None:
    """Raise each patch's largest change of its sum, and of one value, to those between two frames' rows of RGB.

    The last patches overlap their neighbours.
    """
    height, width = first.shape
    down, across = min(_SIDE, height), min(3 * _SIDE, width)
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
