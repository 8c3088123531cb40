"""Things that are left behind or taken away: changes in the temporal median of the picture."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from dask_sbc.detection.alignment import AlignedFrames, matching_gains, range_excess
from dask_sbc.detection.base import Arrays, Channel
from dask_sbc.detection.events import STATIONARY
from dask_sbc.detection.folds import KEYFRAMES
from dask_sbc.detection.scene import SceneModel, VideoClip
from dask_sbc.detection.tails import TailPrior
from dask_sbc.imaging.filters import blur
from dask_sbc.imaging.registration import warp
from dask_sbc.imaging.resampling import block_mean

_NOISE_FLOOR, _NOISE_PER_QUANTILE, _NOISE_PER_VARIABILITY = 0.05, 2.0, 0.3
_VARIABILITY_REACH = 0.06
_NEAREST, _SHORTEST_TAKE_SECONDS = 8, 4.0
_EDGE_SITES = 4
_LEVELS, _UNSEEN = 64, -128  # a median is stored in bytes


class _Backgrounds(NamedTuple):
    """The reference's medians (n, 3, y, x) of one view, and how much they differ from each other near each site.

    `accepted` has further ones, each with a mask of the sites for which it holds.
    """

    medians: np.ndarray
    folds: np.ndarray
    thumbnails: np.ndarray
    variability: np.ndarray
    accepted: list[tuple[np.ndarray, np.ndarray]]


class Still(Channel[VideoClip]):
    """How far the median of some seconds lies from the nearest of the reference's, in units of the noise.

    The state holds the `medians` (n, 3, y, x) at the keyframes, and the `view` that each is aligned to.
    """

    name = "still"
    priors = (TailPrior(floor=1.1, spread=0.12, min_bits=8.5),)
    linking, lag = STATIONARY, (4.6, 3.0)
    min_gain = None  # an accepted event becomes one more background

    @classmethod
    def learn(cls, clip: VideoClip) -> Arrays:
        if not clip.is_keyframe or (view := clip.view) is None:
            return {}
        middle = clip.frames.median(clip.frames.schedule.median_at(clip.snapshot), view).middle
        return {"medians": in_bytes(middle[None]), "view": np.array([view])}

    @classmethod
    def merge(cls, first: Arrays, second: Arrays) -> Arrays:
        rows = super().merge(first, second)
        kept = np.unique(np.linspace(0, len(rows["view"]) - 1, KEYFRAMES).round().astype(np.intp))
        return {name: values[kept] for name, values in rows.items()}

    def score(self, clip: VideoClip) -> list[np.ndarray]:
        if (view := clip.view) is None or not self.state.rows:
            return [clip.zeros()]
        # A single median can catch somebody who only pauses, so two in a row must agree.
        frames, now = clip.frames, clip.frames.schedule.median_at(clip.snapshot)
        centres = frames.schedule.median_before(now), now
        changes = [clip.memo(self._change, frames, clip.scene, centre, view) for centre in centres]
        return [clip.from_view(np.minimum(*changes))]

    def _backgrounds_of(self, scene: SceneModel, view: int) -> _Backgrounds:
        stored, folds = (self.state.rows[name][self.state.rows["view"] == view] for name in ("medians", "fold"))
        medians = np.where(stored == _UNSEEN, np.float32(np.nan), stored / np.float32(_LEVELS))
        changes, half = np.zeros((len(medians), *scene.sites), np.float32), len(medians) // 2
        for change, earlier, later in zip(changes, medians, np.roll(medians, half, axis=0), strict=True):
            change[:] = block_mean(range_excess([later] * 2, [earlier] * 2, matching_gains(later, earlier)))
        subsets = scene.folds.subsets(folds)
        variability = np.min([changes[kept & np.roll(kept, half)].max(axis=0, initial=0) for kept in subsets], axis=0)
        reach = _VARIABILITY_REACH * min(scene.sites)
        variability = blur(ndimage.maximum_filter(blur(variability, 1.0), 2 * round(reach) + 1), reach / 2)
        accepted = [(warp(shown.picture, pose), sites) for shown, pose, sites in scene.accepted_in(view, each=1)]
        return _Backgrounds(medians, folds, np.array(list(map(_thumbnail, medians))), variability, accepted)

    def _change(self, frames: AlignedFrames, scene: SceneModel, snapshot: int, view: int) -> np.ndarray:
        """The score (y, x) of the median around a snapshot, in the view's sites."""
        known, schedule = self.cached(self._backgrounds_of, scene, view), frames.schedule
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
        subsets = [kept for kept in scene.folds.subsets(known.folds[nearest]) if kept.any()] or [nearest >= 0]
        change = np.max([own[kept].min(axis=0) for kept in subsets], axis=0)
        # A change of light alters much of the picture a little, and so raises the noise for all of it.
        noise = _NOISE_FLOOR + _NOISE_PER_QUANTILE * np.quantile(change, 0.9)
        noise = noise + _NOISE_PER_VARIABILITY * known.variability
        for other, (_, sites) in zip(accepted, known.accepted, strict=True):
            np.minimum(change, other, out=change, where=sites)
        # What the picture's edge cuts off cannot be judged.
        inward = np.minimum.outer(*(np.minimum(np.arange(1, n + 1), np.arange(n, 0, -1)) for n in change.shape))
        return np.asarray(change / noise * ~here.captions * np.minimum(1, inward / _EDGE_SITES))


def in_bytes(medians: np.ndarray) -> np.ndarray:
    """High-pass planes as they are stored."""
    return np.asarray(np.nan_to_num(np.rint(medians * _LEVELS).clip(-127, 127), nan=_UNSEEN), np.int8)


def _thumbnail(picture: np.ndarray) -> np.ndarray:
    return block_mean(np.nan_to_num(picture[0]), 4).ravel()
