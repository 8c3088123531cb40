"""Pictures with the light taken out, and the camera's movement from one to another."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import NamedTuple

import numpy as np
from scipy import fft

from dask_sbc.imaging.filters import blur
from dask_sbc.imaging.resampling import block_mean, upsample
from dask_sbc.jit import inner, kernel

_LIGHT_SIGMA = 1.5
"""What varies more slowly than this, in blocks of 4 x 4 pixels, is taken to be light and not things."""
_FAINT = 0.02
_ITERATIONS, _SETTLED = 14, 0.01
_MISMATCH = np.float32(0.25)
"""The difference in texture beyond which a pixel is taken to show something else."""
_WORTH_MOVING, _CERTAINLY_STILL, _NEARLY_STILL = 0.9, 0.12, 0.55

_EDGE, _UNMOVED = np.float32(0.1), 0.06
_LANES, _SUMS = 64, 11
"""A pose is fitted from _SUMS sums. Each is kept in _LANES parts, which vectorise and add alike on every machine."""


class Pose(NamedTuple):
    """Where a picture lies in another: moved by `y` and `x` pixels, and turned about its middle by radians."""

    y: float = 0.0
    x: float = 0.0
    turn: float = 0.0

    def distance(self, shape: tuple[int, ...]) -> float:
        """About how many pixels it moves the points of a picture of this shape."""
        return float(np.hypot(np.hypot(self.y, self.x), self.turn * np.hypot(shape[-2], shape[-1]) / 3))

    def inverse(self) -> "Pose":
        """Exact for the small turns of a shaking camera."""
        return Pose(-self.y, -self.x, -self.turn)


def wide_blur(plane: np.ndarray, sigma: float = _LIGHT_SIGMA) -> np.ndarray:
    """A wide blur of (y, x), computed on blocks of 4 x 4 pixels. `sigma` is in blocks."""
    return upsample(blur(block_mean(plane, 4), sigma), 4, plane.shape)


def log_highpass(logarithm: np.ndarray) -> np.ndarray:
    """A plane of log brightness less its surroundings. Light multiplies brightness, so little of it is left."""
    return np.asarray(logarithm - wide_blur(logarithm))


class NormalizedTexture(NamedTuple):
    """A picture as it is aligned: its fine detail at one contrast everywhere, so that every part has one vote."""

    plane: np.ndarray

    @classmethod
    def of(cls, picture: np.ndarray) -> "NormalizedTexture":
        smooth = blur(picture, 0.8)
        detail = smooth - blur(smooth, 2.0)
        plane = detail / (wide_blur(np.abs(detail)) + np.float32(_FAINT / 4))
        return cls(plane)


def register(fixed: NormalizedTexture, moving: NormalizedTexture) -> Pose:
    """The pose at which `moving` shows what `fixed` shows, from the likeliest shift."""
    return next(registrations(fixed, moving, [1]))


def registrations(fixed: NormalizedTexture, moving: NormalizedTexture, proposals: Sequence[int]) -> Iterator[Pose]:
    """The best pose of `moving` in `fixed` after each of some rising numbers of proposed shifts.

    Phase correlation proposes shifts, and Gauss-Newton steps refine each while giving no weight to what has changed.
    The camera is taken to be still unless moving it is clearly better, so that traffic or water does not drag it.
    """
    best, least = np.zeros(3), _WORTH_MOVING * (still := _fit_pose(fixed.plane, moving.plane, np.zeros(3), 0))
    shifts = chain([(0, 0)], _likely_shifts(fixed, moving, proposals[-1]) if still > _NEARLY_STILL else ())
    tried = set()
    for first, end in pairwise([0, *(count + 1 for count in proposals)]):
        for start in islice(shifts, end - first):
            if still >= _CERTAINLY_STILL and start not in tried:
                tried.add(start)
                pose = np.array([*start, 0.0])
                if (cost := _fit_pose(fixed.plane, moving.plane, pose, _ITERATIONS)) < least:
                    best, least = pose, cost
        yield Pose(*best.tolist())


class CameraTracker:
    """Gives each relief's pose in the one before it. Most cameras stand still, which is quickly seen."""

    def __init__(self) -> None:
        self._last: np.ndarray | None = None
        self._texture: NormalizedTexture | None = None

    def step(self, plane: np.ndarray) -> Pose:
        last, texture, self._last, self._texture = self._last, self._texture, plane, None
        if last is None or _edges_stay(last, plane):
            return Pose()
        self._texture = NormalizedTexture.of(plane)
        return register(texture or NormalizedTexture.of(last), self._texture)


@kernel
def _edges_stay(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether most edges along each axis have moved by less than _UNMOVED pixels."""
    across = down = across_stay = down_stay = 0
    for y in range(1, len(before) - 1, 3):
        for x in range(1, before.shape[1] - 1):
            limit = abs(after[y, x] - before[y, x]) * np.float32(2 / _UNMOVED)
            along_y, along_x = abs(before[y + 1, x] - before[y - 1, x]), abs(before[y, x + 1] - before[y, x - 1])
            across, across_stay = across + (along_x > _EDGE), across_stay + (along_x > max(_EDGE, limit))
            down, down_stay = down + (along_y > _EDGE), down_stay + (along_y > max(_EDGE, limit))
    return 2 * across_stay > across and 2 * down_stay > down


def _likely_shifts(fixed: NormalizedTexture, moving: NormalizedTexture, count: int) -> Iterator[tuple[int, int]]:
    height, width = ((side + 1) // 2 for side in fixed.plane.shape)
    cross = fft.rfft2(block_mean(moving.plane)) * fft.rfft2(block_mean(fixed.plane)).conj()
    surface = fft.irfft2(cross / np.sqrt(np.abs(cross) + np.float32(1e-9)), (height, width))
    for _ in range(count):
        y, x = divmod(int(surface.argmax()), width)
        yield 2 * ((y + height // 2) % height - height // 2), 2 * ((x + width // 2) % width - width // 2)
        surface[np.ix_(np.arange(y - 1, y + 2) % height, np.arange(x - 1, x + 2) % width)] = -np.inf


def warp(plane: np.ndarray, pose: Pose, elsewhere: np.ndarray | None = None) -> np.ndarray:
    """A plane (y, x) laid over the picture that it has this pose in. Where it ends there is NaN, or `elsewhere`."""
    if not any(pose):
        return plane
    warped = np.full(plane.shape, np.nan, np.float32) if elsewhere is None else elsewhere.copy()
    _warp(np.ascontiguousarray(plane, np.float32), np.array(pose), warped)
    return warped


@inner
def sample(plane: np.ndarray, y: np.float32, x: np.float32) -> np.float32:
    """The bilinear value at a point. The edge repeats."""
    y = min(max(y, np.float32(0)), np.float32(plane.shape[0] - 1))
    x = min(max(x, np.float32(0)), np.float32(plane.shape[1] - 1))
    top, left = np.uint32(y), np.uint32(x)
    bottom, right = np.uint32(min(top + 1, plane.shape[0] - 1)), np.uint32(min(left + 1, plane.shape[1] - 1))
    down, across = y - np.float32(top), x - np.float32(left)
    upper = plane[top, left] + across * (plane[top, right] - plane[top, left])
    lower = plane[bottom, left] + across * (plane[bottom, right] - plane[bottom, left])
    return upper + down * (lower - upper)


@kernel
def _warp(plane: np.ndarray, pose: np.ndarray, warped: np.ndarray) -> None:
    height, width = plane.shape
    for y in range(height):
        for x in range(width):
            to_y, to_x = y + pose[0] + pose[2] * (x - width / 2), x + pose[1] - pose[2] * (y - height / 2)
            if -0.5 <= to_y <= height - 0.5 and -0.5 <= to_x <= width - 0.5:
                warped[y, x] = sample(plane, np.float32(to_y), np.float32(to_x))


@kernel
def _fit_pose(fixed: np.ndarray, moving: np.ndarray, pose: np.ndarray, iterations: int) -> float:
    """Improve `pose` in place, and return the mean mismatch there, from 0 to 1."""
    height, width = fixed.shape
    points = len(range(2, height - 2, 3)) * len(range(2, width - 2, 2))
    errors = np.full((points // _LANES + 1) * _LANES, np.nan, np.float32)
    slopes = np.zeros((3, len(errors)), np.float32)
    lanes, sums = np.empty(_SUMS * _LANES, np.float32), np.empty(_SUMS)
    if iterations:
        _slopes(fixed, slopes)
    for iteration in range(iterations + 1):
        tolerance = _MISMATCH**2 * (16 if iteration < min(2, iterations) else 1)  # wide at first, to find the basin
        _errors(fixed, moving, pose, errors)
        _normal_equations(errors, slopes, np.float32(tolerance), lanes, sums)
        yy, yx, yt, xx, xt, tt, by_y, by_x, by_t, cost, count = sums
        if count < height * width / 24:  # a quarter of the picture must overlap
            return 1.0
        if iteration == iterations:
            break
        yy, xx, tt = yy + 1e-3 * count, xx + 1e-3 * count, tt + count
        a, b, c = xx * tt - xt * xt, xt * yt - yx * tt, yx * xt - xx * yt
        d, e, f = yy * tt - yt * yt, yx * yt - yy * xt, yy * xx - yx * yx
        # Texture that the pictures do not share steadies the pose without guiding it, so a poor match steps further.
        determinant = (yy * a + yx * b + yt * c) / (1 + 6 * max(0.0, cost / count - 0.4))
        step_y, step_x = (a * by_y + b * by_x + c * by_t) / determinant, (b * by_y + d * by_x + e * by_t) / determinant
        step_t = (c * by_y + e * by_x + f * by_t) / determinant
        if iteration >= 2 and abs(step_y) + abs(step_x) + abs(step_t) * width / 3 < _SETTLED:
            break
        pose[0], pose[1], pose[2] = pose[0] - step_y, pose[1] - step_x, pose[2] - step_t
    return cost / count


@inner
def _slopes(fixed: np.ndarray, slopes: np.ndarray) -> None:
    """How each point that a pose is fitted on changes with a move along y, along x, and with a turn."""
    (height, width), point = fixed.shape, 0
    for y in range(2, height - 2, 3):
        for x in range(2, width - 2, 2):
            along_y, along_x = (fixed[y + 1, x] - fixed[y - 1, x]) / 2, (fixed[y, x + 1] - fixed[y, x - 1]) / 2
            slopes[0, point], slopes[1, point] = along_y, along_x
            slopes[2, point] = along_y * (x - width / 2) - along_x * (y - height / 2)
            point += 1


@inner
def _errors(fixed: np.ndarray, moving: np.ndarray, pose: np.ndarray, errors: np.ndarray) -> None:
    """`moving` less `fixed` at each point, or NaN outside. Along a row, the move in x is constant."""
    (height, width), point, turn = fixed.shape, 0, np.float32(pose[2])
    for y in range(2, height - 2, 3):
        start_y, move = np.float32(y + pose[0] - pose[2] * width / 2), pose[1] - pose[2] * (y - height / 2)
        whole = int(np.floor(move)) if abs(move) < width else width
        across = np.float32(move - whole)
        for x in range(2, width - 2, 2):
            to_y, error = start_y + turn * np.float32(x), np.float32(np.nan)
            if 1 <= to_y <= np.float32(height - 2) and 1 <= x + whole < width - 2 + (across == 0):
                top, left, right = np.uint32(to_y), np.uint64(x + whole), np.uint64(x + whole + 1)
                bottom = np.uint32(top + 1)
                upper = moving[top, left] + across * (moving[top, right] - moving[top, left])
                lower = moving[bottom, left] + across * (moving[bottom, right] - moving[bottom, left])
                error = upper + (to_y - np.float32(top)) * (lower - upper) - fixed[np.uint64(y), np.uint64(x)]
            errors[np.uint64(point)] = error
            point += 1


@inner
def _normal_equations(
    errors: np.ndarray, slopes: np.ndarray, tolerance: np.float32, lanes: np.ndarray, sums: np.ndarray
) -> None:
    """Write to `sums` the weighted products of slopes with slopes and with errors, the mismatch, and the count."""
    lanes[:] = 0
    for first in range(0, len(errors), _LANES):
        for lane in range(_LANES):
            point = np.uint64(first + lane)
            along_y, along_x, along_t = slopes[0, point], slopes[1, point], slopes[2, point]
            inside = np.float32(not np.isnan(errors[point]))
            error = errors[point] if inside else np.float32(0)
            weight = inside * tolerance / (tolerance + error * error)
            wy, wx, wt = weight * along_y, weight * along_x, weight * along_t
            terms = (wy * along_y, wy * along_x, wy * along_t, wx * along_x, wx * along_t, wt * along_t)
            for number, term in enumerate((*terms, wy * error, wx * error, wt * error, inside - weight, inside)):
                lanes[number * _LANES + lane] += term
    for number in range(_SUMS):
        sums[number] = lanes[number * _LANES : (number + 1) * _LANES].sum()
