"""Things that move faster than is usual at their place."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import ndimage

from dask_sbc.detection.base import Arrays, Channel, ChannelState, add_counts
from dask_sbc.detection.channels.composition import SAME_THING_BITS
from dask_sbc.detection.scene import VideoClip
from dask_sbc.detection.tails import TailPrior
from dask_sbc.imaging.filters import blur
from dask_sbc.imaging.registration import RigidTransform

DIRECTIONS, _SPEEDS = 8, 40
_BLOCK = 8
"""Movement is counted in blocks of this many sites each way."""
_SLOWEST, _SPEED_RATIO = 0.01, 1.2
"""Speeds are in shorter sides of the picture a second. They are counted in bins that grow by this ratio."""
_TOP_QUANTILE = 0.98
_ANYWHERE = 0.6
"""This share of the whole picture's top speed is usual in every place."""
_FEW = 100.0
"""A place where fewer sites than this have been seen moving is judged mostly by the whole picture's movement."""
_BODY_SIGMA = 1.5
"""The sites over which a moving thing's score is pooled."""


class Movers(NamedTuple):
    """The sites that move in one time step, with their speeds and their bins of direction. Bin 0 is to the right."""

    y: np.ndarray
    x: np.ndarray
    speeds: np.ndarray
    directions: np.ndarray

    @classmethod
    def of(cls, velocities: np.ndarray) -> "Movers":
        squares = np.square(velocities).sum(axis=0)
        y, x = np.nonzero(squares > _SLOWEST**2)
        directions = np.rint(np.arctan2(*velocities[:, y, x]) * (DIRECTIONS / 2 / np.pi)).astype(np.intp) % DIRECTIONS
        return cls(y, x, np.sqrt(squares[y, x]), directions)

    def blocks(self, pose: RigidTransform, shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Their rows and columns among the blocks of a view in which the picture has this pose."""
        rows, columns = ((at - round(shift / 2)) // _BLOCK for at, shift in ((self.y, pose.y), (self.x, pose.x)))
        return rows.clip(0, shape[0] - 1), columns.clip(0, shape[1] - 1)


class MotionModel(NamedTuple):
    """For each block (y, x) of a view: the usual top speed, and the bits (y, x, DIRECTIONS) of each direction."""

    top_speed: np.ndarray
    direction_bits: np.ndarray

    @classmethod
    def of(cls, here: np.ndarray, anywhere: np.ndarray, mirror: bool) -> "MotionModel":
        """From the counts of a view and of all footage. A block borrows from its neighbours, and then from all."""
        if mirror:
            opposite = (DIRECTIONS // 2 - np.arange(DIRECTIONS)) % DIRECTIONS
            here, anywhere = (here + here[:, :, opposite]) / 2, (anywhere + anywhere[opposite]) / 2
        near = ndimage.gaussian_filter(here.astype(np.float64), (1, 1, 0, 0), mode="constant")
        trust = near.sum(axis=(2, 3)) / (near.sum(axis=(2, 3)) + _FEW)
        overall = _top_speed(anywhere.sum(axis=0))
        top_speed = np.maximum(_top_speed(near.sum(axis=2)) ** trust * overall ** (1 - trust), _ANYWHERE * overall)
        # Directions on either side count too, and every one gets a little, so that few movers forbid nothing.
        counts = near.sum(axis=3) + _FEW * (anywhere.sum(axis=1) + _FEW) / (anywhere.sum() + _FEW * DIRECTIONS)
        counts = counts + np.roll(counts, 1, axis=2) + np.roll(counts, -1, axis=2)
        bits = -np.log2(counts / counts.max(axis=2, keepdims=True))
        return cls(top_speed.astype(np.float32), bits.astype(np.float32))


def _top_speed(counts: np.ndarray) -> np.ndarray:
    """The speed that few exceed, from counts (..., _SPEEDS)."""
    below = np.cumsum(counts, axis=-1) / np.maximum(counts.sum(axis=-1, keepdims=True), 1e-9)
    before = np.concatenate([np.zeros_like(below[..., :1]), below[..., :-1]], axis=-1)
    bins = np.clip((_TOP_QUANTILE - before) / np.maximum(below - before, 1e-12), 0, 1).sum(axis=-1)
    return np.asarray(_SLOWEST * _SPEED_RATIO ** np.where(below[..., -1] > 0.5, bins, 0))


class Speed(Channel[VideoClip]):
    """A site's speed as a multiple of the usual top speed there.

    The state counts moving sites by direction and speed: `moved` in each block of each view, and `moved_anywhere` in
    all footage, also that which shows no view.
    """

    name = "speed"
    priors = (TailPrior(floor=0.7, spread=0.055, min_bits=2.0),)
    must_last = True
    min_gain: ClassVar[float | None] = SAME_THING_BITS
    min_gain_if_equal: ClassVar[float | None] = -3.5
    merge = staticmethod(add_counts)

    def __init__(self, state: ChannelState) -> None:
        super().__init__(state)
        self._models: dict[int | None, MotionModel] = {}

    @classmethod
    def learn(cls, clip: VideoClip) -> Arrays:
        blocks = [-(-side // _BLOCK) for side in clip.scene.sites]
        moved = np.zeros((len(clip.scene.views), *blocks, DIRECTIONS, _SPEEDS), np.int64)
        anywhere = np.zeros((DIRECTIONS, _SPEEDS), np.int64)
        for movers in map(Movers.of, clip.velocities):
            speeds = np.clip(np.log(movers.speeds / _SLOWEST) / np.log(_SPEED_RATIO), 0, _SPEEDS - 1).astype(np.intp)
            np.add.at(anywhere, (movers.directions, speeds), 1)
            for view, pose, _ in clip.views_in_sight:
                np.add.at(moved[view], (*movers.blocks(pose, blocks), movers.directions, speeds), 1)
        return {"moved": moved[None], "moved_anywhere": anywhere[None]}

    def score(self, clip: VideoClip) -> list[np.ndarray]:
        maps, model = clip.zeros(), self._model(clip.view, clip.scene.mirror)
        for row, step in enumerate(clip.steps if clip.velocities.any() else ()):
            if row and step % clip.frames.schedule.gap:  # it shares the last step's velocities
                maps[row] = maps[row - 1]
                continue
            movers = Movers.of(clip.velocities[row])
            blocks = movers.blocks(clip.registration.pose, model.top_speed.shape)
            speeds = movers.speeds / (model.top_speed[blocks] + _SLOWEST)
            maps[row, movers.y, movers.x] = self._score_movers(speeds, model.direction_bits[*blocks, movers.directions])
            maps[row] = blur(maps[row], _BODY_SIGMA)
        return [maps]

    def _score_movers(self, relative_speeds: np.ndarray, direction_bits: np.ndarray) -> np.ndarray:
        return relative_speeds

    def _model(self, view: int | None, mirror: bool) -> MotionModel:
        """For footage that shows no view, it has one block."""
        if view not in self._models:
            rows = self.state.rows
            here = np.zeros((1, 1, DIRECTIONS, _SPEEDS)) if view is None else rows["moved"][:, view].sum(axis=0)
            self._models[view] = MotionModel.of(here, rows["moved_anywhere"].sum(axis=0), mirror)
        return self._models[view]
