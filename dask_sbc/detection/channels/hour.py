"""Things that pass at an hour when their place is always empty."""

import numpy as np
from scipy import ndimage

from dask_sbc.detection.base import Arrays, Channel, add_counts, is_in_use
from dask_sbc.detection.scene import SceneModel, VideoClip
from dask_sbc.detection.tails import TailPrior
from dask_sbc.imaging.filters import blur
from dask_sbc.imaging.resampling import block_mean

_BLOCK = 8  # sites each way
_WATCHED_SECONDS = 1.5 * 3600
"""An hour of the day is known to be empty only if it was watched for this long, which takes more than one day."""
_MAX_HOURS = 4
_USED_SHARE = 1e-3
"""A block is in use at an hour if things pass near it for this share of the time. Moths and noise stay below it."""


class Hour(Channel[VideoClip]):
    """How many hours lie between a passing thing and the nearest hour of the day at which things pass there.

    The state has the seconds for which each hour was `watched`, and in which something `passed` each block then. Hours
    are in UTC, so a change of the clocks moves habits by one. Footage without a clock time adds and scores nothing.
    """

    name = "hour"
    priors = (TailPrior(floor=1.0, spread=0.1, min_bits=7.0),)
    must_last = True
    merge = staticmethod(add_counts)

    @classmethod
    def learn(cls, clip: VideoClip) -> Arrays:
        if (hour := clip.hour) is None or (view := clip.view) is None:
            return {}
        is_passed = block_mean(clip.passing > 0.5, _BLOCK) > 0
        seconds, skipped = np.multiply([len(clip.steps), clip.skipped], clip.frames.schedule.step_seconds)
        watched, passed = np.zeros((1, 24), np.float32), np.zeros((1, 24, *is_passed.shape), np.float32)
        watched[0, hour], passed[0, hour] = seconds + skipped, seconds * is_passed
        return {"view": np.array([view]), "watched": watched, "passed": passed}

    def score(self, clip: VideoClip) -> list[np.ndarray]:
        if not self.state.rows or (hour := clip.hour) is None or (view := clip.view) is None:
            return [clip.zeros()]
        distances = self.cached(self._distances_in, clip.scene, view)[hour]
        rows, columns = (np.arange(side) // _BLOCK for side in clip.scene.sites)
        return [clip.from_view(distances[rows[:, None], columns] * blur(clip.passing, 1.0))]

    def _distances_in(self, scene: SceneModel, view: int) -> np.ndarray:
        """The score (hour, y, x) of a passing thing in each block."""
        rows = {name: values[self.state.rows["view"] == view] for name, values in self.state.rows.items()}
        near = ndimage.maximum_filter(rows["passed"], (1, 1, 3, 3))
        watched, subsets = rows["watched"].sum(axis=0)[:, None, None], scene.folds.subsets(rows["fold"])
        is_used = np.all([is_in_use(near[kept].sum(axis=0), watched, _USED_SHARE) for kept in subsets], axis=0)
        is_used |= watched < _WATCHED_SECONDS
        reaches = range(1, 2 * _MAX_HOURS, 2)
        empty = [~ndimage.maximum_filter1d(is_used, width, axis=0, mode="wrap") for width in reaches]
        return np.asarray(np.sum(empty, axis=0), np.float32)
