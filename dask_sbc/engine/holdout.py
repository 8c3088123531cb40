"""Which windows of a reference are held out, to learn how normal material scores."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.reference_index import window_edges
from dask_sbc.composition.search import Exclusion
from dask_sbc.detection.calibration import HeldOut, held_out_reach, units_needed
from dask_sbc.detection.surprise import without_light
from dask_sbc.store.contents import Contents
from dask_sbc.store.layout import Placed
from dask_sbc.store.manifest import key_of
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


def _enough_steps(settings: Settings, rate: float) -> float:
    units = max(_LEAST_MINUTES if settings.temporal else _LEAST_IMAGES, _SPARE * units_needed(rate))
    return units * 60 / settings.step_seconds if settings.temporal else units


def thinned(known: Sequence[HeldOut], settings: Settings, rate: float) -> list[HeldOut]:
    """At most twice as much as the `rate` needs, chosen blindly. Each append adds a window, and would slow the next."""
    shuffled = sorted(known, key=lambda window: key_of(window.item, window.start))
    totals, most = accumulate(window.steps for window in shuffled), 2 * _enough_steps(settings, rate)
    return sorted(window for window, total in zip(shuffled, totals, strict=True) if total <= most)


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

    added = [one for one in contents.placed(range(first_item or 0, len(contents.items))) if one.segment.is_plain]
    count = min(len(added), math.ceil(len(added) * _enough_steps(settings, rate) / contents.steps))
    chosen = (added[i * len(added) // count] for i in range(count))
    due = {(one.segment.item, start) for one in chosen for start in edges(one)[:-1]}
    if first_item is None:
        due -= {(window.item, window.start) for window in known}
    else:
        due |= {(w.item, w.start) for w in sorted(known, key=lambda window: -window.peak)[: math.ceil(len(due) / 2)]}

    members = {number: contents.member(number) for number in sorted({number for number, _ in due})}
    digests = contents.digests.among(member.item.digest for member in members.values())
    for one in (one for one in contents.placed(members) if one.segment.is_plain):
        number = one.segment.item
        item, steps = members[number].item, members[number].grid[0]
        # An item may be the only one of its weather. Held out whole, it would set the threshold for all the others.
        reach = held_out_reach(steps, settings.step_seconds, alone=True) if settings.is_observed else None
        reach = reach or held_out_reach(steps, settings.step_seconds, alone=len(contents.items) == 1)
        if reach is None or digests[item.digest][1] > 1:  # a copy would explain its twin perfectly
            continue
        for start, stop in pairwise(edges(one)):
            if (number, start) in due:
                yield HeldOutWindow(one, start, stop, settings.working_size(item.size), Exclusion(number, reach))
