"""Windows in which nothing moves. Their first few time steps are described and searched, and stand for the rest."""

from collections.abc import Iterable, Iterator
from itertools import count, islice, pairwise

import numpy as np

from dask_sbc.composition.features.descriptor import Descriptor
from dask_sbc.composition.gather import BlockFindings
from dask_sbc.composition.model import Encoder
from dask_sbc.jit import kernel

PERIOD = 4
"""The time steps that are carried forward. One would not do, since irregularity is pooled over time."""
_SIDE = 8
_TOLERANCE, _LEAST, _MOST = 0.07, 1.0, 3.0  # of the picture's mean deviation, and within these grey levels
_MOST_OF_A_PIXEL = 48 / 255  # A patch's mean hides fine stripes that slide, and a lamp that changes colour.


def is_at_rest(frames: Iterable[np.ndarray]) -> bool:
    """Whether every frame is within noise of the first. It stops at the first that is not."""
    frames = iter(frames)
    patches = _patches(first := next(frames))
    limit = np.clip(_TOLERANCE * np.abs(patches - patches.mean()).mean(), _LEAST, _MOST)
    return all(
        np.abs(_patches(later) - patches).max() <= limit
        and (np.maximum(later, first) - np.minimum(later, first)).max() <= _MOST_OF_A_PIXEL * np.iinfo(first.dtype).max
        for later in frames
    )


def describe_windows(
    descriptor: Descriptor, encoder: Encoder, frames: Iterable[np.ndarray], lead: int, edges: list[int]
) -> np.ndarray:
    """The cells of the windows between the time steps `edges`, the first of which is 0 and follows `lead` frames."""
    held, per_step, halo = _Held(frames), descriptor.frames_per_step, descriptor.halo

    def first_frame(step: int) -> int:
        return max(0, lead + step * per_step - halo)

    def described(start: int, stop: int) -> Iterator[np.ndarray]:
        first = first_frame(start)
        return map(
            encoder.encode, descriptor.describe(held.since(first), lead + start * per_step - first, stop - start)
        )

    cells: list[np.ndarray] = []
    running = None
    for start, stop in pairwise(edges):
        own = islice(held.since(first_frame(start)), lead + stop * per_step + halo - first_frame(start))
        if stop - start >= 2 * PERIOD and is_at_rest(own):
            running, some = None, list(described(start, start + PERIOD))
            cells += [some[step % PERIOD] for step in range(stop - start)]
            held.drop_before(first_frame(stop))
        else:
            running = running or described(start, edges[-1])
            for step in range(start, stop):
                cells.append(next(running))
                held.drop_before(first_frame(step + 1))
    return np.stack(cells)


def repeats(cells: np.ndarray) -> bool:
    """Whether these cells (t, y, x, dimensions) are those of a window at rest."""
    return (
        len(cells) >= 2 * PERIOD
        and np.array_equal(cells[0], cells[PERIOD])
        and np.array_equal(cells[PERIOD:], cells[:-PERIOD])
    )


def carried(found: BlockFindings, steps: int) -> BlockFindings:
    """The findings of a block's first PERIOD, for so many `steps`. Each repeat borrows the same cells once more."""
    turns, rows = np.divmod(np.arange(steps), PERIOD)
    shifts = np.tile(found.shifts, (turns[-1] + 1, 1, 1))
    shifts[..., 2] -= PERIOD * np.arange(len(shifts))[:, None]
    owner = found.owner[rows]
    owner += (owner >= 0) * (len(found.shifts) * turns[:, None, None]).astype(owner.dtype)
    return BlockFindings(
        found.corner, shifts.reshape(-1, 5), owner, found.evidence[rows], found.pes[rows], found.remaining[rows]
    )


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


def _patches(frame: np.ndarray) -> np.ndarray:
    """The mean of each patch over all colours, in grey levels of 255. The last ones overlap their neighbours."""
    height, width = frame.shape[:2]
    sums = np.empty((-(-height // _SIDE), -(-width // _SIDE)), np.float32)
    down, across = min(_SIDE, height), 3 * min(_SIDE, width)
    _sum_patches(np.require(frame, requirements=["C", "W"]).reshape(height, -1), down, across, sums)
    return sums * np.float32(255 / np.iinfo(frame.dtype).max / (down * across))


@kernel
def _sum_patches(rows: np.ndarray, down: int, across: int, sums: np.ndarray) -> None:
    columns = np.empty(rows.shape[1], np.uint32)
    for y in range(len(sums)):
        columns[:] = 0
        for row in rows[min(y * down, len(rows) - down) :][:down]:
            for i in range(len(columns)):
                columns[i] += row[i]
        for x in range(sums.shape[1]):
            sums[y, x] = columns[min(x * across, len(columns) - across) :][:across].sum()
