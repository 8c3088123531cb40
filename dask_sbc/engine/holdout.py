"""Which windows of a reference are held out, to learn how normal material scores."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.reference_index import window_edges
from dask_sbc.composition.search import Exclusion
from dask_sbc.detection.calibration import HeldOut, held_out_reach
from dask_sbc.store.contents import Contents, Placed

MAX_IMAGES = 1000
MAX_SECONDS = 2 * 3600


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

    def scored(self, irregularity: np.ndarray) -> HeldOut:
        return HeldOut(self.placed.segment.item, self.start, self.stop - self.start, float(irregularity.max()))


def windows_to_hold_out(contents: Contents, known: Sequence[HeldOut], first_item: int) -> Iterator[HeldOutWindow]:
    """The windows of the items from `first_item` on, and those of the `known` ones that need scoring again.

    More reference can only explain more, and the threshold rests on the highest scores. So those are the ones
    scored again, half as many as there are new ones.
    """
    settings = contents.settings

    def edges(one: Placed) -> list[int]:
        return [one.segment.start + edge for edge in window_edges(one.segment.shape[0], settings.block[0])]

    placed = [one for one in contents.placed() if not one.segment.mirrored]
    budget = MAX_SECONDS / settings.step_seconds if settings.temporal else MAX_IMAGES
    added = [one for one in placed if one.segment.item >= first_item]
    count = min(len(added), math.ceil(len(added) * budget / sum(one.segment.shape[0] for one in placed)))
    chosen = (added[i * len(added) // count] for i in range(count))
    due = {(one.segment.item, start) for one in chosen for start in edges(one)[:-1]}
    due |= {(w.item, w.start) for w in sorted(known, key=lambda window: -window.peak)[: math.ceil(len(due) / 2)]}

    copies, grids = Counter(item.digest for item in contents.items), contents.grids()
    for one in placed:
        number, item = one.segment.item, contents.items[one.segment.item]
        reach = held_out_reach(grids[number][0], settings.step_seconds, alone=len(grids) == 1)
        if reach is None or copies[item.digest] > 1:  # a copy would explain its twin perfectly
            continue
        for start, stop in pairwise(edges(one)):
            if (number, start) in due:
                yield HeldOutWindow(one, start, stop, settings.working_size(item.size), Exclusion(number, reach))
