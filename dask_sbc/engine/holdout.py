"""Which windows of a reference are held out, to learn how normal material scores."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.reference_index import window_edges
from dask_sbc.composition.search import Exclusion
from dask_sbc.detection.calibration import HeldOut, held_out_reach, units_needed
from dask_sbc.detection.surprise import without_light
from dask_sbc.store.contents import Contents, Placed
from dask_sbc.store.records import Settings

_LEAST_IMAGES, _LEAST_MINUTES, _SPARE = 1000, 120, 1.1


class HeldOutWindow(NamedTuple):
    """The time steps from `start` to `stop` of a stored segment, and what they may not be composed from."""

    placed: Placed
    start: int
    stop: int
    size: tuple[int, int]
    exclusion: Exclusion

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.stop - self.start, *self.placed.segment.shape[1:]

    @property
    def rows(self) -> slice:
        """Its cells among those of its shard."""
        return self.placed.rows(self.start, self.stop)

    def scored(self, irregularity: np.ndarray, settings: Settings) -> HeldOut:
        peak = (without_light(irregularity) if settings.is_observed else irregularity).max()
        return HeldOut(self.placed.segment.item, self.start, self.stop - self.start, float(peak))


def windows_to_hold_out(
    contents: Contents, known: Sequence[HeldOut], first_item: int | None, rate: float
) -> Iterator[HeldOutWindow]:
    """The windows of the items from `first_item` on, and those of the `known` ones that need scoring again.

    More reference can only explain more, and the threshold rests on the highest scores. So those are the ones
    scored again, half as many as there are new ones. Of a large reference only a sample is taken, which is enough to
    vouch for the false-alarm `rate`. With no new item, these are the windows that such a sample still lacks.
    """
    settings = contents.settings

    def edges(one: Placed) -> list[int]:
        return [one.segment.start + edge for edge in window_edges(one.segment.shape[0], settings.block[0])]

    placed = [one for one in contents.placed() if one.segment.is_plain]
    units = max(_LEAST_MINUTES if settings.temporal else _LEAST_IMAGES, _SPARE * units_needed(rate))
    budget = units * 60 / settings.step_seconds if settings.temporal else units
    added = [one for one in placed if one.segment.item >= (first_item or 0)]
    count = min(len(added), math.ceil(len(added) * budget / sum(one.segment.shape[0] for one in placed)))
    chosen = (added[i * len(added) // count] for i in range(count))
    due = {(one.segment.item, start) for one in chosen for start in edges(one)[:-1]}
    if first_item is None:
        due -= {(window.item, window.start) for window in known}
    else:
        due |= {(w.item, w.start) for w in sorted(known, key=lambda window: -window.peak)[: math.ceil(len(due) / 2)]}

    copies, grids = Counter(item.digest for item in contents.items), contents.grids()
    for one in placed:
        number, item = one.segment.item, contents.items[one.segment.item]
        steps = grids[number][0]
        # An item may be the only one of its weather. Held out whole, it would set the threshold for all the others.
        reach = held_out_reach(steps, settings.step_seconds, alone=True) if settings.is_observed else None
        reach = reach or held_out_reach(steps, settings.step_seconds, alone=len(grids) == 1)
        if reach is None or copies[item.digest] > 1:  # a copy would explain its twin perfectly
            continue
        for start, stop in pairwise(edges(one)):
            if (number, start) in due:
                yield HeldOutWindow(one, start, stop, settings.working_size(item.size), Exclusion(number, reach))
