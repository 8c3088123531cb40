"""Deciding from the snapshots alone where and when nothing changes. All channels, and the composition, then save work.

A *period* is at rest if nothing but a caption changes in it. One snapshot *holds* it, and the following periods too
until they differ from that one, or their *stretch* ends.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from dask_sbc.detection.observation import Observation, changed_sites, without_caption


class Rest:
    """The periods at rest of an observation, which must reach back to the start of their stretch."""

    def __init__(self, observation: Observation) -> None:
        self._observation, self._schedule = observation, observation.schedule
        self._holders = observation.holders

    def holder(self, period: range) -> int | None:
        """The snapshot that stands for a period, if that is at rest."""
        if period not in self._holders:
            schedule, own = self._schedule, self._schedule.spanning(period)
            follows = period.start > schedule.stretch_start(period.start)
            earlier = self.holder(schedule.period_at(period.start - 1)) if follows else None
            candidates = [one for one in (earlier, own[len(own) // 2]) if one is not None and len(own) > 1]
            self._holders[period] = next((one for one in candidates if self._are_like(own, one)), None)
        return self._holders[period]

    def holder_around(self, period: range) -> int | None:
        """The `holder`, if it also stands for the seconds around the period, on which the channels depend."""
        holder = self.holder(period)
        return holder if holder is not None and self._are_like(self._schedule.surrounding(period), holder) else None

    def changing(self, *spans: range) -> np.ndarray:
        """A mask (y, x) of the sites that are not the same throughout these ranges of time steps."""
        return self._differing([snapshot for steps in spans for snapshot in self._schedule.spanning(steps)])

    def _are_like(self, snapshots: Sequence[int], holder: int) -> bool:
        return not self._differing([holder, *snapshots]).any()

    def _differing(self, snapshots: Sequence[int]) -> np.ndarray:
        planes = list(map(self._observation.smoothed, snapshots))
        changed = changed_sites(reduce(np.maximum, planes) - reduce(np.minimum, planes))
        return without_caption(changed, self._observation.snapshot(snapshots[0])) | self._schedule.is_time_lapse
