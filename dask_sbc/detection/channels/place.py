"""Things that pass where nothing has passed before."""

import numpy as np
from scipy import ndimage

from dask_sbc.detection.base import Arrays, Channel, ChannelState, add_counts
from dask_sbc.detection.scene import VideoClip
from dask_sbc.detection.tails import TailPrior
from dask_sbc.imaging.filters import blur

_MIN_SHARE = 1e-4
"""A site counts as used once something has passed it in this share of the snapshots."""
_MAX_DISTANCE = 0.3


class Place(Channel[VideoClip]):
    """The distance from a passing thing to the nearest site that is used, in shorter sides of the picture.

    The state counts, for each site of each view, the snapshots in which something `passed` it.
    """

    name = "place"
    priors = (TailPrior(floor=0.04, spread=0.12, min_bits=7.0),)
    merge = staticmethod(add_counts)

    def __init__(self, state: ChannelState) -> None:
        super().__init__(state)
        self._distances: dict[int, np.ndarray] = {}

    @classmethod
    def learn(cls, clip: VideoClip) -> Arrays:
        passed = np.zeros((1, len(clip.scene.views), *clip.scene.sites), np.int64)
        for view, _, _ in clip.views_in_sight if clip.holds_snapshot else ():
            passed[0, view] = clip.frames.passing(clip.snapshot, view) > 0.5
        return {"passed": passed}

    def score(self, clip: VideoClip) -> list[np.ndarray]:
        if (view := clip.view) is None:
            return [clip.zeros()]
        if view not in self._distances:
            self._distances[view] = _distances(self.state.rows["passed"][:, view].sum(axis=0), clip.scene.seen[view])
        return [clip.from_view(blur(self._distances[view] * clip.passing, 0.8))]


def _distances(passed: np.ndarray, seen: np.ndarray) -> np.ndarray:
    used = passed > _MIN_SHARE * seen
    distances = ndimage.distance_transform_edt(~used) / min(seen.shape) if used.any() else _MAX_DISTANCE
    return np.asarray(np.minimum(distances, _MAX_DISTANCE) * (seen > 0), np.float32)
