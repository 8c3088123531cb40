"""Things that pass where nothing has passed before."""

import numpy as np
from scipy import ndimage

from dask_sbc.detection.base import Arrays, Channel, add_counts, is_in_use
from dask_sbc.detection.scene import SceneModel, VideoClip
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
    must_last = True
    merge = staticmethod(add_counts)

    @classmethod
    def learn(cls, clip: VideoClip) -> Arrays:
        views = [one.view for one in clip.views_in_sight if clip.holds_snapshot]
        passed = [clip.frames.passing(clip.snapshot, view) > 0.5 for view in views]
        return {"view": np.array(views), "passed": np.array(passed, np.int32)} if views else {}

    def score(self, clip: VideoClip) -> list[np.ndarray]:
        if (view := clip.view) is None or view not in clip.scene.seen:
            return [clip.zeros()]
        return [clip.from_view(blur(self.cached(self._distances_in, clip.scene, view) * clip.passing, 0.8))]

    def _distances_in(self, scene: SceneModel, view: int) -> np.ndarray:
        passed, folds = (self.state.rows[name][self.state.rows["view"] == view] for name in ("passed", "fold"))
        seen, subsets = scene.seen[view], scene.folds.subsets(folds)
        used = np.all([is_in_use(passed[kept].sum(axis=0), seen, _MIN_SHARE) for kept in subsets], axis=0)
        distances = ndimage.distance_transform_edt(~used) / min(seen.shape) if used.any() else _MAX_DISTANCE
        return np.asarray(np.minimum(distances, _MAX_DISTANCE) * (seen > 0), np.float32)
