"""Video cells of 4 x 4 pixels and two frames: brightness, edges and motion, from structure tensors at two scales."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
from scipy.ndimage import gaussian_filter1d

from dask_sbc.composition.descriptors import Round, cell_grid
from dask_sbc.composition.filters import LUMA, blur
from dask_sbc.composition.model import Encoder
from dask_sbc.composition.motion_kernels import (
    CHANGE_PLANE,
    MOMENTS,
    add_scaled,
    change_feature,
    half_luma,
    motion_features,
    normalise,
    pair_moments,
)
from dask_sbc.composition.pooling import pool_frames

_PAIR_WEIGHTS = {-1: 1, 0: 2, 1: 1}
"""A step averages the changes between frames, by their distance from its own. More would blur a gait."""
_POOL_CELLS, _POOL_STEPS, _LEANING_BITS = 2.75, 1.5, 32
_CUT_REACH = 4
_CUT_RATIO = 2.0
_CUT_FLOOR = 0.002
_MOVING = 0.008  # a change of brightness from frame to frame that is more than noise
_CONTRAST = 0.12  # every frame is scaled to this mean deviation, so exposure is of no account
_MIN_CONTRAST = 0.03  # but the noise of a blank frame is not magnified


class VideoDescriptor:
    temporal = True
    dimensions = 16
    frames_per_step = 2
    halo = max(_PAIR_WEIGHTS) + _CUT_REACH
    taps = np.array([(0, 0, 0), (0, 2, 0), (0, -2, 0), (0, 0, 2), (0, 0, -2), (1, 0, 0), (-1, 0, 0)], np.int32)
    rounds: tuple[Round, ...] = (
        Round((32, 16, 16), 1.0, 2, 2),
        Round((8, 8, 8), 1.0, 2, 2),
        Round((4, 4, 4), 0.5, 2, 2),
        Round((2, 2, 2), 0.1, 3, 2),
        Round((1, 2, 2), 0.02, 8, 3),
    )
    whitening = 0.0
    overlap = 27
    work = 1

    def describe(self, frames: Iterable[np.ndarray], lead: int, steps: int) -> Iterator[np.ndarray]:
        pairs = enumerate(_pairs(iter(frames)))  # pair i is the change from frame i to frame i + 1
        moments: dict[int, np.ndarray] = {}
        change: dict[int, float] = {}
        reach = max(_PAIR_WEIGHTS) + _CUT_REACH
        for own in range(lead, lead + 2 * steps, 2):
            for number, pair in islice(pairs, own + reach - max(moments, default=-1)):
                moments[number], change[number] = pair
            centre = min(own, max(moments) + 1)  # a step may begin past the last frame
            weights = {centre + step: weight for step, weight in _PAIR_WEIGHTS.items() if centre + step in moments}
            steady = {number: weight for number, weight in weights.items() if not _is_cut(number, change)} or weights
            total, mean = sum(steady.values()), np.zeros_like(moments[min(steady)])
            for number, weight in steady.items():
                add_scaled(moments[number].ravel(), np.float32(weight / total), mean.ravel())
            yield _features(mean)
            for number in [number for number in moments if number < own - reach]:
                del moments[number], change[number]

    def changing(self, cells: np.ndarray, encoder: Encoder) -> np.ndarray:
        return encoder.decode(cells, CHANGE_PLANE) > change_feature(_MOVING)

    def pool(self, surplus: np.ndarray) -> np.ndarray:
        """A mean that leans to the worst cells, so that a figure is not lost in the still background around it."""
        spread = pool_frames(np.exp2(surplus / _LEANING_BITS) - 1, _POOL_CELLS)
        pooled = gaussian_filter1d(spread, _POOL_STEPS, axis=0, truncate=2.5)
        # A window's outermost steps have too few neighbours, and would give most false alarms.
        margin = min(2, (len(pooled) - 1) // 2)
        inner = np.clip(np.arange(len(pooled)), margin, len(pooled) - 1 - margin)
        return np.asarray(_LEANING_BITS * np.log2(np.maximum(1 + pooled[inner], 1e-6)))


def _is_cut(pair: int, change: dict[int, float]) -> bool:
    """A cut or a key frame changes the whole picture far more than the pairs around it do. It is no motion."""
    # The very next pairs are passed over, so that a single odd frame, which makes two such pairs, counts too.
    around = [change[n] for n in range(pair - _CUT_REACH, pair + _CUT_REACH + 1) if abs(n - pair) > 1 and n in change]
    return bool(around) and change[pair] > _CUT_RATIO * max(around) + _CUT_FLOOR


def _levels(frame: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Normalised brightness at half of the working size, and at the size of the cells."""
    height, width = cell_grid(frame.shape[:2])
    if frame.shape[:2] != (4 * height, 4 * width):
        frame = np.pad(frame, [(0, -frame.shape[0] % 4), (0, -frame.shape[1] % 4), (0, 0)], "edge")
    fine, coarse = np.empty((2 * height, 2 * width), np.float32), np.empty((height, width), np.float32)
    weights = np.array(LUMA, np.float32) / np.float32(4 * np.iinfo(frame.dtype).max)
    half_luma(np.require(frame, requirements=["C", "W"]).reshape(4 * height, -1), weights, fine, coarse)
    normalise(fine.ravel(), coarse.ravel(), _CONTRAST, _MIN_CONTRAST)
    return fine, blur(coarse, 0.6)


def _pairs(frames: Iterator[np.ndarray]) -> Iterator[tuple[np.ndarray, float]]:
    """The moments (scale, MOMENTS, y, x) of each two successive frames, and their mean change."""
    levels = map(_levels, frames)
    before = next(levels)
    after: tuple[np.ndarray, np.ndarray] | None = next(levels, before)  # a lone frame stands still
    while after is not None:
        moments = np.empty((2, MOMENTS, *after[1].shape), np.float32)
        change = after[1] - before[1]
        # A blinking light moves the frame's mean, and with it all that is still. The median change undoes that.
        sample = change[::2, ::2].ravel()
        drift = np.partition(sample, len(sample) // 2)[len(sample) // 2]
        for scale in range(2):
            pair_moments(before[scale], after[scale] - drift, moments[scale])
        yield moments, float(np.abs(change).mean())
        before, after = after, next(levels, None)


def _features(moments: np.ndarray) -> np.ndarray:
    height, width = moments.shape[-2:]
    planes = np.empty((VideoDescriptor.dimensions, height * width), np.float32)
    motion_features(blur(moments[0], 0.65).reshape(MOMENTS, -1), blur(moments[1], 1.0).reshape(MOMENTS, -1), planes)
    return planes.T.reshape(height, width, -1)
