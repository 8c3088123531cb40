"""Saving work on cells that do not change.

A few time steps, a `StillPeriod`, are described and searched once. In that window and the next ones, the cells outside
the box of what has changed since keep their descriptors, evidence and regions. Only that box is described and searched.
A window with a box is still gathered whole, since the box cuts into the regions around it.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from dask_sbc.composition.gather import BlockRegions
from dask_sbc.shapes.grid import bounding_box

WHOLE = np.s_[:, :]
STILL_PERIOD = 4
"""The time steps that are carried forward. One would not do, since irregularity is pooled over time."""
_MAX_WORK = 0.8
"""Carrying has a cost of its own, and pays only if at most this share of a window's cells is left to search."""


class StillPeriod(NamedTuple):
    """The `cells` of STILL_PERIOD time `steps`, and those (y, x) that are `changing` in them, and are not carried.

    `found` keeps what has been searched of it, for the windows that share it.
    """

    steps: range
    cells: np.ndarray
    changing: np.ndarray
    found: dict[Any, BlockRegions]

    def repeated(self, steps: int) -> np.ndarray:
        return self.cells[np.arange(steps) % STILL_PERIOD]


class Window(NamedTuple):
    """The descriptors (t, y, x, dimensions) of an item from time step `start` on.

    With a `period`, the cells outside the `box` (y, x) repeat that. If the box is empty, the window may also be the
    same as the one before: it `repeats`. `scores` is passed through to the detection.
    """

    cells: np.ndarray
    start: int
    period: StillPeriod | None = None
    box: tuple[slice, ...] = WHOLE
    repeats: bool = False
    scores: Any = None

    @property
    def steps(self) -> range:
        return range(self.start, self.start + len(self.cells))

    @property
    def is_still(self) -> bool:
        return not self.cells[0][self.box].size


def windows_of(cells: np.ndarray, edges: Sequence[int]) -> list[Window]:
    """Cut the cells between the time steps `edges` into windows in which none is taken to be still."""
    return [Window(cells[start - edges[0] : stop - edges[0]], start) for start, stop in pairwise(edges)]


def describe_windows(
    described: Callable[[range, tuple[slice, ...]], np.ndarray],
    edges: Sequence[int],
    start: int,
    changing: Callable[[range, range], np.ndarray],
    stretch_start: Callable[[int], int],
) -> list[Window]:
    """The windows between the time steps `edges` of an item, from the edge `start` on.

    `described` gives the cells of some time steps in a box (y, x), and `changing` a mask of the cells that are not the
    same throughout two ranges of them. No period is kept from before the `stretch_start` of a window. The earlier edges
    serve to find the period, so they must reach back to that.
    """

    def cheapest(steps: range, period: StillPeriod | None) -> tuple[StillPeriod | None, tuple[slice, ...]]:
        """The last period, a new one or none, whichever leaves the least work, and the box that is left."""
        own = steps[:STILL_PERIOD]
        box, share = _box_of(changed := changing(own, steps))
        work = share + len(own) / len(steps)
        if period and period.steps.start >= stretch_start(steps.start):
            kept_box, kept_share = _box_of(changing(period.steps, steps) | period.changing)
            # A window with an empty box needs no frames at all, which is worth a new period.
            if kept_share <= (min(work, _MAX_WORK) if share else 0):
                return period, kept_box
        if work > _MAX_WORK:
            return None, WHOLE
        return StillPeriod(own, described(own, WHOLE), changing(own, own) & changed, {}), box

    def window(steps: range, period: StillPeriod | None, box: tuple[slice, ...], last: Window | None) -> Window:
        if period is None:
            return Window(described(steps, WHOLE), steps.start)
        if last and last.is_still and last.period is period and last.box == box and len(last.cells) == len(steps):
            return last._replace(start=steps.start, repeats=True)
        carried = Window(period.repeated(len(steps)), steps.start, period, box)
        if not carried.is_still:
            carried.cells[:, *box] = described(steps, box)
        return carried

    windows: list[Window] = []
    period = None
    for steps in starmap(range, pairwise(edges)):
        period, box = cheapest(steps, period)
        if steps.start >= start:
            windows.append(window(steps, period, box, windows[-1] if windows else None))
    return windows


def _box_of(mask: np.ndarray) -> tuple[tuple[slice, ...], float]:
    """A mask's bounding box, and its share of the area."""
    box = bounding_box(mask)
    return box, mask[box].size / mask.size
