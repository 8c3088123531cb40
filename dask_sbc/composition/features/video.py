"""Video cells of 4 x 4 pixels and a few frames: brightness, edges and motion, from structure tensors at two scales."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np
from scipy.ndimage import gaussian_filter1d

from dask_sbc.composition.features.descriptor import SearchRound, cell_grid
from dask_sbc.composition.model import Encoder
from dask_sbc.imaging.filters import LUMA, blur, blur_zero_padded, interleaved_rows
from dask_sbc.jit import inner, kernel

_POOL_CELLS, _POOL_FRAMES = 2.75, 3
_SOFTMAX_BITS = 32 / math.log(2)  # in pooling, a cell weighs twice as much for each 32 bits
CELL_REACH = 3  # the cells around one that its features depend on
_CUT_REACH = 4
_CUT_RATIO = 2.0
_CUT_FLOOR = 0.002
_MOVING = 0.008  # a change of brightness from frame to frame that is more than noise
_CONTRAST = 0.12  # every frame is scaled to this mean deviation, which cancels exposure
_MIN_CONTRAST = 0.03  # but the noise of a blank frame is not magnified
_QUARTER_LUMA = {size: np.array(LUMA, np.float32) / np.float32(4 * (256**size - 1)) for size in (1, 2)}


class VideoDescriptor:
    """The built-in `Descriptor` for video. Motion is measured between neighbouring frames, however long a time step is.

    A step averages the frame pairs up to the next steps, with weights that fall linearly. With fewer, a gait would look
    different at each phase at which it is sampled. More would blur it.
    """

    temporal = True
    stride = 4
    dimensions = 16
    taps = np.array([(0, 0, 0), (0, 2, 0), (0, -2, 0), (0, 0, 2), (0, 0, -2), (1, 0, 0), (-1, 0, 0)], np.int32)
    rounds: tuple[SearchRound, ...] = (
        SearchRound((32, 16, 16), 1.0, 2, 2),
        SearchRound((8, 8, 8), 1.0, 2, 2),
        SearchRound((4, 4, 4), 0.5, 2, 2),
        SearchRound((2, 2, 2), 0.1, 3, 2),
        SearchRound((1, 2, 2), 0.02, 8, 3),
    )
    whitening = 0.0
    overlap = 27
    work = 1

    def __init__(self, frames_per_step: int = 2) -> None:
        self.frames_per_step, self.halo = frames_per_step, frames_per_step - 1 + _CUT_REACH

    def describe(
        self, frames: Iterable[np.ndarray], lead: int, steps: int, area: tuple[slice, ...] = np.s_[:, :]
    ) -> Iterator[np.ndarray]:
        box = [slice(max(0, (one.start or 0) - CELL_REACH), one.stop and one.stop + CELL_REACH) for one in area]
        within = [slice((a.start or 0) - b.start, a.stop and a.stop - b.start) for a, b in zip(area, box, strict=True)]
        upcoming = enumerate(_pairs(iter(frames), box))  # pair i is the change from frame i to frame i + 1
        pairs, length = dict[int, _FramePair](), self.frames_per_step
        for own in range(lead, lead + length * steps, length):
            pairs.update(islice(upcoming, own + self.halo - max(pairs, default=-1)))
            centre = min(own, max(pairs) + 1)  # a step may begin past the last frame
            weights = {number: length - abs(number - centre) for number in pairs if abs(number - centre) < length}
            steady = {number: weight for number, weight in weights.items() if not _is_cut(number, pairs)} or weights
            moments, total = np.zeros_like(pairs[min(steady)].moments()), sum(steady.values())
            for number, weight in steady.items():
                _add_scaled(pairs[number].moments().ravel(), np.float32(weight / total), moments.ravel())
            yield _features(moments)[*within]
            pairs = {number: pair for number, pair in pairs.items() if number >= own + length - self.halo}

    def changing(self, cells: np.ndarray, encoder: Encoder) -> np.ndarray:
        # Well above the flicker, CHANGE_PLANE holds the square root of the change in brightness.
        return encoder.decode(cells, CHANGE_PLANE) > float(_CHANGE * _MOVING**0.5)

    def pool(self, surplus: np.ndarray) -> np.ndarray:
        """A log-mean-exp, which favours the worst cells so that a small object is not averaged away."""
        spread = blur_zero_padded(np.exp(surplus / _SOFTMAX_BITS) - 1, _POOL_CELLS)
        pooled = gaussian_filter1d(spread, _POOL_FRAMES / self.frames_per_step, axis=0, truncate=2.5)
        # A window's outermost steps have too few neighbours, and would give most false alarms.
        margin = min(math.ceil(_POOL_FRAMES / self.frames_per_step), (len(pooled) - 1) // 2)
        inner = np.clip(np.arange(len(pooled)), margin, len(pooled) - 1 - margin)
        return _SOFTMAX_BITS * np.log(np.maximum(1 + pooled[inner], 1e-6))


class _FramePair:
    """The pyramids of two successive frames in a box of cells, and the mean absolute `change` of the whole frames."""

    def __init__(self, before: Sequence[np.ndarray], after: Sequence[np.ndarray], box: Sequence[slice]) -> None:
        change = after[1] - before[1]
        # A blinking light shifts the frame's mean, and so every normalised pixel. The median change undoes that.
        sample = change[::2, ::2].flatten()
        sample.partition(len(sample) // 2)
        self.change, self._drift = float(np.abs(change).sum()) / change.size, sample[len(sample) // 2]
        finer = [slice(2 * side.start, side.stop and 2 * side.stop) for side in box]
        self._before, self._after = ((fine[*finer], coarse[*box]) for fine, coarse in (before, after))
        self._moments = np.zeros(0)

    def moments(self) -> np.ndarray:
        """The structure tensors (scale, MOMENTS, y, x). They are lazy, since finding cuts does not need them."""
        if not self._moments.size:  # `cached_property` would lock out the other threads, before Python 3.12
            self._moments = np.empty((2, MOMENTS, *self._after[1].shape), np.float32)
            for scale in range(2):
                before = np.ascontiguousarray(self._before[scale])
                pair_moments(before, self._after[scale] - self._drift, self._moments[scale])
        return self._moments


def _is_cut(pair: int, pairs: Mapping[int, _FramePair]) -> bool:
    """Whether a pair changes far more than those around it, as at a cut or a key frame. That is not motion."""
    # Adjacent pairs are left out, so that a single odd frame, which makes two such pairs, is detected too.
    near = range(pair - _CUT_REACH, pair + _CUT_REACH + 1)
    around = [pairs[n].change for n in near if abs(n - pair) > 1 and n in pairs]
    return bool(around) and pairs[pair].change > _CUT_RATIO * max(around) + _CUT_FLOOR


def _pyramid(frame: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Normalised brightness at half of the working size, and at the size of the cells."""
    height, width = cell_grid(frame.shape[:2], VideoDescriptor.stride)
    if frame.shape[:2] != (4 * height, 4 * width):
        given, (rows, columns, _) = frame, frame.shape
        frame = np.empty((4 * height, 4 * width, 3), given.dtype)  # np.pad takes three times as long
        frame[:rows, :columns], frame[:rows, columns:] = given, given[:, -1:]
        frame[rows:] = frame[rows - 1]
    fine, coarse = np.empty((2 * height, 2 * width), np.float32), np.empty((height, width), np.float32)
    half_luma(interleaved_rows(frame), _QUARTER_LUMA[frame.itemsize], fine, coarse)
    normalise(fine, coarse, _CONTRAST, _MIN_CONTRAST)
    return fine, blur(coarse, 0.6)


def _pairs(frames: Iterator[np.ndarray], box: Sequence[slice]) -> Iterator[_FramePair]:
    levels = map(_pyramid, frames)
    before = next(levels)
    after: tuple[np.ndarray, np.ndarray] | None = next(levels, before)  # a lone frame stands still
    while after is not None:
        yield _FramePair(before, after, box)
        before, after = after, next(levels, None)


def _features(moments: np.ndarray) -> np.ndarray:
    height, width = moments.shape[-2:]
    planes = np.empty((VideoDescriptor.dimensions, height * width), np.float32)
    motion_features(blur(moments[0], 0.65).reshape(MOMENTS, -1), blur(moments[1], 1.0).reshape(MOMENTS, -1), planes)
    return planes.T.reshape(height, width, -1)


MOMENTS = 7
"""Cell means of the products xx, xy, yy, xt, yt and tt of the derivatives, and of the brightness."""
_DAMPING = np.float32(0.007**2)  # gradients weaker than this cannot show motion
_FLICKER = np.float32(0.006**2)
_HALF_SPEED = np.float32(0.5)  # pixels a frame at which compressed flow reaches 1/2
_FLOW, _SPEED, _CHANGE = np.float32(0.7), np.float32(1.5), np.float32(1.0)  # weights beside the edges' 1
_ZERO, _HALF, _NOISE = np.float32(0), np.float32(0.5), np.float32(1e-5)
_OUTLIER = 2.0  # mean deviations
CHANGE_PLANE, BRIGHTNESS_PLANE = 4, 2
AT_REST = {plane: float(_CHANGE * _NOISE**0.25) * (plane % 5 == CHANGE_PLANE) for plane in (0, 1, *range(3, 10))}
"""The value of each motion feature where nothing moves."""


@kernel
def half_luma(rgb: np.ndarray, weights: np.ndarray, fine: np.ndarray, coarse: np.ndarray) -> None:
    """Write luma at half size to `fine` and at a quarter to `coarse`. `weights` apply to sums of 2 x 2 RGB pixels."""
    red, green, blue = weights[0], weights[1], weights[2]
    row = np.empty(rgb.shape[1], np.float32)
    for y in range(fine.shape[0]):
        for i in range(len(row)):
            row[i] = np.int32(rgb[2 * y, i] + rgb[2 * y + 1, i])
        for x in range(fine.shape[1]):
            i = 6 * x
            fine[y, x] = (
                red * (row[i] + row[i + 3]) + green * (row[i + 1] + row[i + 4]) + blue * (row[i + 2] + row[i + 5])
            )
    for y in range(coarse.shape[0]):
        for x in range(coarse.shape[1]):
            upper = fine[2 * y, 2 * x] + fine[2 * y, 2 * x + 1]
            lower = fine[2 * y + 1, 2 * x] + fine[2 * y + 1, 2 * x + 1]
            coarse[y, x] = np.float32(0.25) * (upper + lower)


@kernel
def normalise(fine: np.ndarray, coarse: np.ndarray, contrast: float, min_contrast: float) -> None:
    """Shift and scale two pyramid levels alike, so that `coarse` has mean 0 and mean deviation `contrast`.

    Both are estimated twice, the second time with outliers clipped. Otherwise a bright object that enters would change
    every cell of the frame.
    """
    mean, reach = np.float32(0), np.float32(np.inf)
    for _ in range(2):
        totals, deviations = np.zeros(coarse.shape[1]), np.zeros(coarse.shape[1])  # by column, which vectorises
        for y in range(len(coarse)):
            for x in range(len(totals)):
                totals[x] += min(max(coarse[y, x] - mean, -reach), reach)
        mean += np.float32(totals.sum() / coarse.size)
        for y in range(len(coarse)):
            for x in range(len(totals)):
                deviations[x] += min(abs(coarse[y, x] - mean), reach)
        reach = np.float32(_OUTLIER * deviations.sum() / coarse.size)
    gain = np.float32(contrast / max(deviations.sum() / coarse.size, min_contrast))
    for level in fine.ravel(), coarse.ravel():
        for i in range(len(level)):
            level[i] = (level[i] - mean) * gain


@kernel
def _add_scaled(values: np.ndarray, weight: np.float32, total: np.ndarray) -> None:
    for i in range(len(total)):
        total[i] += weight * values[i]


@kernel
def pair_moments(before: np.ndarray, after: np.ndarray, moments: np.ndarray) -> None:
    """Fill `moments` (MOMENTS, y, x) from two frames that are (y, x) or (2y, 2x)."""
    height, width = before.shape
    stride = height // moments.shape[1]
    quarter = np.float32(0.25)
    row, sums = np.empty(width + 2, np.float32), np.empty((MOMENTS, width), np.float32)
    derivatives = np.empty((4, width), np.float32)
    for cell_y in range(moments.shape[1]):
        sums[:] = 0
        for y in range(stride * cell_y, stride * (cell_y + 1)):
            here, above, below = np.uint64(y), np.uint64(max(y - 1, 0)), np.uint64(min(y + 1, height - 1))
            for x in range(width):
                row[x + 1] = before[here, x] + after[here, x]
            row[0], row[width + 1] = row[1], row[width]
            for x in range(width):
                derivatives[0, x] = quarter * (row[x + 2] - row[x])
                derivatives[3, x] = _HALF * row[x + 1]
            for x in range(width):
                derivatives[1, x] = quarter * (before[below, x] + after[below, x] - before[above, x] - after[above, x])
            for x in range(width):
                derivatives[2, x] = after[here, x] - before[here, x]
            for moment, (first, second) in enumerate(((0, 0), (0, 1), (1, 1), (0, 2), (1, 2), (2, 2))):
                for x in range(width):
                    sums[moment, x] += derivatives[first, x] * derivatives[second, x]
            for x in range(width):
                sums[6, x] += derivatives[3, x]
        for moment in range(MOMENTS):
            if stride == 1:
                for x in range(width):
                    moments[moment, cell_y, x] = sums[moment, x]
            else:
                for x in range(moments.shape[2]):
                    moments[moment, cell_y, x] = quarter * (sums[moment, 2 * x] + sums[moment, 2 * x + 1])


@inner
def _strength(energy: np.float32) -> np.float32:
    """The square root of a magnitude, given its square."""
    return np.sqrt(np.sqrt(max(energy, _ZERO) + _NOISE))


@inner
def _above_noise(change: np.float32) -> np.float32:
    """A gate that is near 0 for sensor and codec noise and near 1 above it, so that still cells match closely."""
    return change / (change + _FLICKER)


@inner
def _motion(moments: np.ndarray, pixels: np.float32, planes: np.ndarray, first: int) -> None:
    """Write five planes: Lucas-Kanade flow along x and y, its magnitude, change over gradient, and the change itself.

    Speeds are compressed as f / (f0 + |f|), or fast normal motion would outweigh all other features.
    """
    for i in range(moments.shape[1]):
        xx, xy, yy = moments[0, i] + _DAMPING, moments[1, i], moments[2, i] + _DAMPING
        scale = pixels * _above_noise(moments[5, i]) / max(xx * yy - xy * xy, _DAMPING * _DAMPING)
        planes[first, i] = scale * (xy * moments[4, i] - yy * moments[3, i])
        planes[first + 1, i] = scale * (xy * moments[3, i] - xx * moments[4, i])
    for i in range(moments.shape[1]):
        u, v = planes[first, i], planes[first + 1, i]
        size = np.sqrt(u * u + v * v)
        squeeze = _FLOW / (_HALF_SPEED + size)
        planes[first, i], planes[first + 1, i], planes[first + 2, i] = u * squeeze, v * squeeze, size * squeeze
    for i in range(moments.shape[1]):
        change = moments[5, i] * _above_noise(moments[5, i]) ** 2
        rate = pixels * np.sqrt(change / (moments[0, i] + moments[2, i] + _DAMPING + _DAMPING))
        planes[first + 3, i] = _SPEED * rate / (_HALF_SPEED + rate)
        planes[first + 4, i] = _CHANGE * _strength(change)


@kernel
def motion_features(fine: np.ndarray, coarse: np.ndarray, planes: np.ndarray) -> None:
    """Fill 16 `planes` from the moments (MOMENTS, cells) at half of the working size and at a quarter.

    Planes 0-4 and 5-9 are `_motion` at the fine and the coarse scale, except that plane 2 is brightness. Planes 10-13
    are fine edges in four directions, and 14-15 coarse edges in two.
    """
    _motion(fine, np.float32(2), planes, 0)
    _motion(coarse, np.float32(4), planes, 5)
    for i in range(planes.shape[1]):
        planes[2, i] = fine[6, i]
    for i in range(planes.shape[1]):
        planes[10, i], planes[11, i] = _strength(fine[0, i]), _strength(fine[2, i])
    for i in range(planes.shape[1]):
        mean = _HALF * (fine[0, i] + fine[2, i])
        planes[12, i], planes[13, i] = _strength(mean + fine[1, i]), _strength(mean - fine[1, i])
    for i in range(planes.shape[1]):
        planes[14, i], planes[15, i] = _strength(coarse[0, i]), _strength(coarse[2, i])
