"""Things that move faster than is usual at their place."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from dask_sbc.detection.base import Arrays, Channel, add_counts
from dask_sbc.detection.channels.composition import SAME_THING_BITS
from dask_sbc.detection.scene import SceneModel, VideoClip
from dask_sbc.detection.tails import TailPrior
from dask_sbc.imaging.filters import blur
from dask_sbc.imaging.registration import RigidTransform

ANY_VIEW = -1
_BLOCK = 8
"""Movement is counted in blocks of this many sites each way."""
_SLOWEST, _SPEED_RATIO, _SPEEDS = 0.01, 1.2, 40
"""Speeds are in shorter sides of the picture a second. They are counted in bins that grow by this ratio."""
_TOP_QUANTILE = 0.98
_ANYWHERE = 0.6
"""This share of the whole picture's top speed is usual in every place."""
_FEW = 100.0
"""A place where fewer sites than this have been seen moving is judged mostly by the whole picture's movement."""
_BODY_SIGMA = 1.5
"""The sites over which a moving thing's score is pooled."""


class Speed(Channel[VideoClip]):
    """A site's speed as a multiple of the usual top speed there.

    The state counts the sites that `moved` by block and speed, in each view. The rows of ANY_VIEW count all footage.
    """

    name = "speed"
    priors = (TailPrior(floor=0.7, spread=0.055, min_bits=2.0),)
    must_last = True
    min_gain, min_gain_if_equal = SAME_THING_BITS, -3.5
    merge = staticmethod(add_counts)

    @classmethod
    def learn(cls, clip: VideoClip) -> Arrays:
        poses = {ANY_VIEW: RigidTransform()} | {view: pose for view, pose, _ in clip.views_in_sight}
        moved = np.zeros((len(poses), *(-(-side // _BLOCK) for side in clip.scene.sites), _SPEEDS), np.int64)
        if clip.velocities.any():
            y, x, speeds = _movers(clip.velocities)
            bins = np.clip(np.log(speeds / _SLOWEST) / np.log(_SPEED_RATIO), 0, _SPEEDS - 1).astype(np.intp)
            for counts, pose in zip(moved, poses.values(), strict=True):
                np.add.at(counts, (*_blocks(y, x, pose, counts.shape), bins), 1)
        return {"view": np.array([*poses]), "moved": moved}

    def score(self, clip: VideoClip) -> list[np.ndarray]:
        maps, top_speeds = clip.zeros(), self.cached(self._top_speeds_in, clip.scene, clip.view)
        for row, step in enumerate(clip.steps if clip.velocities.any() else ()):
            if row and step % clip.frames.schedule.flow_steps:  # it shares the last step's velocities
                maps[row] = maps[row - 1]
                continue
            y, x, speeds = _movers(clip.velocities[row])
            maps[row, y, x] = speeds / (top_speeds[_blocks(y, x, clip.registration.pose, top_speeds.shape)] + _SLOWEST)
            maps[row] = blur(maps[row], _BODY_SIGMA)
        return [maps]

    @staticmethod
    def pooled(clip: VideoClip) -> np.ndarray:
        """The speeds (t, y, x) themselves, pooled as their scores are."""
        return blur(np.hypot(*clip.velocities.swapaxes(0, 1)), _BODY_SIGMA) if clip.velocities.any() else clip.zeros()

    def _top_speeds_in(self, scene: SceneModel, view: int | None) -> np.ndarray:
        """The usual top speed of each block (y, x). A block borrows from its neighbours, and then from all footage."""
        moved, views, found = self.state.rows["moved"], self.state.rows["view"], []
        for kept in scene.folds.subsets(self.state.rows["fold"]):
            here = moved[kept & (views == view)].sum(axis=0, dtype=np.float64)
            near = ndimage.gaussian_filter(here, (1, 1, 0), mode="constant")
            trust = near.sum(axis=2) / (near.sum(axis=2) + _FEW)
            overall = _top_speed(moved[kept & (views == ANY_VIEW)].sum(axis=(0, 1, 2)))
            found.append(np.maximum(_top_speed(near) ** trust * overall ** (1 - trust), _ANYWHERE * overall))
        return np.asarray(np.min(found, axis=0), np.float32)


def _movers(velocities: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows, columns and speeds of the sites that move, from velocities (..., 2, y, x)."""
    squares = np.square(velocities).sum(axis=-3)
    moving = np.nonzero(squares > _SLOWEST**2)
    return moving[-2], moving[-1], np.sqrt(squares[moving])


def _blocks(y: np.ndarray, x: np.ndarray, pose: RigidTransform, shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of some sites among the blocks of a view in which the picture has this pose."""
    rows, columns = ((at - round(shift / 2)) // _BLOCK for at, shift in ((y, pose.y), (x, pose.x)))
    return rows.clip(0, shape[0] - 1), columns.clip(0, shape[1] - 1)


def _top_speed(counts: np.ndarray) -> np.ndarray:
    """The speed that few exceed, from counts (..., _SPEEDS)."""
    below = np.cumsum(counts, axis=-1) / np.maximum(counts.sum(axis=-1, keepdims=True), 1e-9)
    before = np.concatenate([np.zeros_like(below[..., :1]), below[..., :-1]], axis=-1)
    bins = np.clip((_TOP_QUANTILE - before) / np.maximum(below - before, 1e-12), 0, 1).sum(axis=-1)
    return np.asarray(_SLOWEST * _SPEED_RATIO ** np.where(below[..., -1] > 0.5, bins, 0))
