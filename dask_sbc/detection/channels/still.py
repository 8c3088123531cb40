"""Things that are left behind or taken away: changes in the temporal median of the picture."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from dask_sbc.detection.alignment import AlignedFrames, matching_gains, range_excess
from dask_sbc.detection.base import Arrays, Channel, ChannelState
from dask_sbc.detection.events import STATIONARY
from dask_sbc.detection.scene import SceneModel, VideoClip
from dask_sbc.detection.tails import TailPrior
from dask_sbc.imaging.filters import blur
from dask_sbc.imaging.resampling import block_mean

_NOISE_FLOOR, _NOISE_PER_QUANTILE, _NOISE_PER_VARIABILITY = 0.05, 2.0, 0.3
_VARIABILITY_REACH = 0.06
_NEAREST, _SHORTEST_TAKE_SECONDS = 8, 4.0
_EDGE_SITES = 4


class _Backgrounds(NamedTuple):
    """The reference's medians (n, 3, y, x) of one view, and how much they differ from each other near each site.

    `accepted` has further ones, each with a mask of the sites for which it holds.
    """

    medians: np.ndarray
    thumbnails: np.ndarray
    variability: np.ndarray
    accepted: list[tuple[np.ndarray, np.ndarray]]


class Still(Channel[VideoClip]):
    """How far the median of some seconds lies from the nearest of the reference's, in units of the noise.

    The state holds the `medians` (n, 3, y, x) at the keyframes, and the `views` that they are aligned to.
    """

    name = "still"
    priors = (TailPrior(floor=1.1, spread=0.12, min_bits=8.5),)
    linking = STATIONARY
    min_gain = None  # an accepted event becomes one more background

    def __init__(self, state: ChannelState) -> None:
        super().__init__(state)
        self._backgrounds: dict[int, _Backgrounds] = {}

    @classmethod
    def learn(cls, clip: VideoClip) -> Arrays:
        views = [one.view for one in clip.views_in_sight] if clip.is_keyframe else []
        medians = [clip.frames.median(clip.frames.schedule.median_at(clip.snapshot), view).middle for view in views]
        shape = clip.scene.views[0].picture.shape
        return {"medians": np.array(medians, np.float16).reshape(-1, *shape), "views": np.array(views, np.int32)}

    def score(self, clip: VideoClip) -> list[np.ndarray]:
        if (view := clip.view) is None:
            return [clip.zeros()]
        if view not in self._backgrounds:
            self._backgrounds[view] = self._backgrounds_of(clip.scene, view)
        # A single median can catch somebody who only pauses, so two in a row must agree.
        frames, now = clip.frames, clip.frames.schedule.median_at(clip.snapshot)
        changes = [clip.memo(self._change, frames, n, view) for n in (frames.schedule.median_before(now), now)]
        return [clip.from_view(np.minimum(*changes))]

    def _backgrounds_of(self, scene: SceneModel, view: int) -> _Backgrounds:
        medians = self.state.rows["medians"][self.state.rows["views"] == view].astype(np.float32)
        variability = np.zeros(scene.sites, np.float32)
        for earlier, later in zip(medians, np.roll(medians, len(medians) // 2, axis=0), strict=True):
            change = range_excess([later] * 2, [earlier] * 2, matching_gains(later, earlier))
            variability = np.maximum(variability, block_mean(change))
        reach = _VARIABILITY_REACH * min(scene.sites)
        variability = blur(ndimage.maximum_filter(blur(variability, 1.0), 2 * round(reach) + 1), reach / 2)
        return _Backgrounds(medians, np.array(list(map(_thumbnail, medians))), variability, [*scene.accepted_in(view)])

    def _change(self, frames: AlignedFrames, snapshot: int, view: int) -> np.ndarray:
        """The score (y, x) of the median around a snapshot, in the view's sites."""
        known, schedule = self._backgrounds[view], frames.schedule
        if not len(known.medians) or schedule.take_frames(snapshot) < _SHORTEST_TAKE_SECONDS * schedule.fps:
            return np.zeros_like(known.variability)
        here = frames.median(snapshot, view)
        nearest = np.argsort(np.abs(known.thumbnails - _thumbnail(here.middle)).sum(axis=1), kind="stable")[:_NEAREST]
        changes = []
        for background in [*known.medians[nearest], *(picture for picture, _ in known.accepted)]:
            gains = matching_gains(here.middle, background)
            come = range_excess(here.outer, [background] * 2, gains)
            changes.append(np.maximum(come, range_excess([background] * 2, here.outer, gains[::-1].copy())))
        own, accepted = np.split(blur(block_mean(np.array(changes)), 1.0), [len(nearest)])
        change = own.min(axis=0)
        # A change of light alters much of the picture a little, and so raises the noise for all of it.
        noise = _NOISE_FLOOR + _NOISE_PER_QUANTILE * np.quantile(change, 0.9)
        noise = noise + _NOISE_PER_VARIABILITY * known.variability
        for other, (_, sites) in zip(accepted, known.accepted, strict=True):
            np.minimum(change, other, out=change, where=sites)
        # What the picture's edge cuts off cannot be judged.
        inward = np.minimum.outer(*(np.minimum(np.arange(1, n + 1), np.arange(n, 0, -1)) for n in change.shape))
        return np.asarray(change / noise * ~here.captions * np.minimum(1, inward / _EDGE_SITES))


def _thumbnail(picture: np.ndarray) -> np.ndarray:
    return block_mean(np.nan_to_num(picture[0]), 4).ravel()
