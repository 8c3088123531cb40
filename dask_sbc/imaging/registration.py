"""Rigid registration of frames, robust to changes of light and to moving objects."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy import fft

from dask_sbc.imaging.filters import blur
from dask_sbc.imaging.resampling import block_mean, upsample
from dask_sbc.jit import inner, kernel

_LIGHT_SIGMA = 1.5
"""The scale, in blocks of 4 x 4 pixels, above which variation is taken to be illumination."""
_CONTRAST_FLOOR = np.float32(0.005)
_ITERATIONS, _CONVERGED = 14, 0.01
_OUTLIER_SCALE = np.float32(0.25)
"""The residual in normalised texture at which a pixel gets half of its weight."""
_REQUIRED_COST_RATIO = 0.9  # of the identity's cost, which another transform must beat
_STATIC_COST = 0.12  # if the identity costs less, nothing else is tried
_SMALL_MOTION_COST = 0.55  # if it costs less, phase correlation is skipped
_PHASE_PEAKS = 6
_MIN_GRADIENT, _MAX_STATIC_SHIFT = np.float32(0.1), 0.06
_LANES, _SUMS = 64, 11
"""Gauss-Newton needs _SUMS sums. Each is kept in _LANES parts, so it vectorises and adds alike on every machine."""


class RigidTransform(NamedTuple):
    """A translation by `y` and `x` pixels, and a small rotation about the centre by `turn` radians."""

    y: float = 0.0
    x: float = 0.0
    turn: float = 0.0

    def distance(self, shape: tuple[int, ...]) -> float:
        """The typical displacement in pixels of the points of an image of this shape."""
        return float(np.hypot(np.hypot(self.y, self.x), self.turn * np.hypot(shape[-2], shape[-1]) / 3))

    def inverse(self) -> "RigidTransform":
        """The inverse to first order, which is enough for the small rotations of a shaking camera."""
        return RigidTransform(-self.y, -self.x, -self.turn)


def wide_blur(plane: np.ndarray) -> np.ndarray:
    """A fast, wide Gaussian blur of (..., y, x), made at a quarter of the size."""
    return upsample(blur(block_mean(plane, 4), _LIGHT_SIGMA), 4, plane.shape[-2:])


def log_highpass(logarithm: np.ndarray) -> np.ndarray:
    """Subtract the local mean from log brightness (..., y, x). That removes most illumination, which multiplies."""
    return logarithm - wide_blur(logarithm)


def normalized_texture(picture: np.ndarray) -> np.ndarray:
    """Band-pass (y, x) and divide it by its local contrast, so that all parts weigh alike in registration."""
    smooth = blur(picture, 0.8)
    detail = smooth - blur(smooth, 2.0)
    return detail / (wide_blur(np.abs(detail)) + _CONTRAST_FLOOR)


def register(fixed: np.ndarray, moving: np.ndarray) -> RigidTransform:
    """The transform with which `warp` aligns `moving` to `fixed`. Each is a `normalized_texture`.

    >>> image = np.random.default_rng(0).random((48, 64))
    >>> found = register(normalized_texture(image), normalized_texture(np.roll(image, (2, -6), (0, 1))))
    >>> round(found.y), round(found.x)
    (2, -6)
    """
    return next(registrations(fixed, moving))


def registrations(fixed: np.ndarray, moving: np.ndarray) -> Iterator[RigidTransform]:
    """Yield the best transform from the likeliest starting shift, and then the best from all of them.

    Phase correlation proposes the shifts, and robust Gauss-Newton steps refine each. The identity is kept unless
    another transform is clearly better, so that traffic or water is not taken for camera motion.
    """
    identity_cost = _refine_transform(fixed, moving, np.zeros(3), 0)
    best, least_cost = RigidTransform(), _REQUIRED_COST_RATIO * identity_cost
    peaks = _phase_correlation_peaks(fixed, moving) if identity_cost > _SMALL_MOTION_COST else ()
    tried = set()
    for starts in [(0, 0), *islice(peaks, 1)], peaks:
        for start in starts:
            if identity_cost >= _STATIC_COST and start not in tried:
                tried.add(start)
                transform = np.array([*start, 0.0])
                if (cost := _refine_transform(fixed, moving, transform, _ITERATIONS)) < least_cost:
                    best, least_cost = RigidTransform(*transform.tolist()), cost
        yield best


class CameraTracker:
    """Registers each `log_highpass` frame to the one before it. A cheap test skips that while the camera is static."""

    def __init__(self) -> None:
        self._last: np.ndarray | None = None
        self._texture: np.ndarray | None = None

    def step(self, plane: np.ndarray) -> RigidTransform:
        last, texture, self._last, self._texture = self._last, self._texture, plane, None
        if last is None or _is_static(last, plane):
            return RigidTransform()
        self._texture = normalized_texture(plane)
        return register(normalized_texture(last) if texture is None else texture, self._texture)


@kernel
def _is_static(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether most edges along each axis have moved by less than _MAX_STATIC_SHIFT pixels."""
    across = down = across_stay = down_stay = 0
    for y in range(1, len(before) - 1, 3):
        for x in range(1, before.shape[1] - 1):
            limit = abs(after[y, x] - before[y, x]) * np.float32(2 / _MAX_STATIC_SHIFT)
            along_y, along_x = abs(before[y + 1, x] - before[y - 1, x]), abs(before[y, x + 1] - before[y, x - 1])
            across, down = across + (along_x > _MIN_GRADIENT), down + (along_y > _MIN_GRADIENT)
            across_stay += along_x > max(_MIN_GRADIENT, limit)
            down_stay += along_y > max(_MIN_GRADIENT, limit)
    return 2 * across_stay > across and 2 * down_stay > down


def _phase_correlation_peaks(fixed: np.ndarray, moving: np.ndarray) -> Iterator[tuple[int, int]]:
    height, width = ((side + 1) // 2 for side in fixed.shape)
    cross = fft.rfft2(block_mean(moving)) * fft.rfft2(block_mean(fixed)).conj()
    surface = fft.irfft2(cross / np.sqrt(np.abs(cross) + np.float32(1e-9)), (height, width))
    for _ in range(_PHASE_PEAKS):
        y, x = divmod(int(surface.argmax()), width)
        yield 2 * ((y + height // 2) % height - height // 2), 2 * ((x + width // 2) % width - width // 2)
        surface[np.ix_(np.arange(y - 1, y + 2) % height, np.arange(x - 1, x + 2) % width)] = -np.inf


def warp(plane: np.ndarray, transform: RigidTransform, fill: np.ndarray | None = None) -> np.ndarray:
    """Resample (..., y, x) bilinearly under a transform. Pixels that it does not cover are NaN, or from `fill`."""
    if not any(transform):
        return plane
    warped = np.full(plane.shape, np.nan, np.float32) if fill is None else fill.copy()
    for index in np.ndindex(plane.shape[:-2]):
        _warp(np.ascontiguousarray(plane[index], np.float32), np.array(transform), warped[index])
    return warped


@inner
def _bilinear(plane: np.ndarray, y: np.float32, x: np.float32) -> np.float32:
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
def _warp(plane: np.ndarray, transform: np.ndarray, warped: np.ndarray) -> None:
    height, width = plane.shape
    for y in range(height):
        for x in range(width):
            to_y = y + transform[0] + transform[2] * (x - width / 2)
            to_x = x + transform[1] - transform[2] * (y - height / 2)
            if -0.5 <= to_y <= height - 0.5 and -0.5 <= to_x <= width - 0.5:
                warped[y, x] = _bilinear(plane, np.float32(to_y), np.float32(to_x))


@kernel
def _refine_transform(fixed: np.ndarray, moving: np.ndarray, transform: np.ndarray, iterations: int) -> float:
    """Improve `transform` (y, x, turn) in place by Gauss-Newton steps. Return the mean robust cost, from 0 to 1."""
    height, width = fixed.shape
    points = len(range(2, height - 2, 3)) * len(range(2, width - 2, 2))
    residuals = np.full((points // _LANES + 1) * _LANES, np.nan, np.float32)
    jacobian = np.zeros((3, len(residuals)), np.float32)
    lanes, sums = np.empty(_SUMS * _LANES, np.float32), np.empty(_SUMS)
    if iterations:
        _jacobian(fixed, jacobian)
    for iteration in range(iterations + 1):
        is_early = iteration < min(2, iterations)
        tolerance = _OUTLIER_SCALE**2 * (16 if is_early else 1)  # wide at first, to find the basin
        _residuals(fixed, moving, transform, residuals)
        _normal_equations(residuals, jacobian, np.float32(tolerance), lanes, sums)
        yy, yx, yt, xx, xt, tt, by_y, by_x, by_t, cost, count = sums
        if count < height * width / 24:  # a quarter of the picture must overlap
            return 1.0
        if iteration == iterations:
            break
        # The damped 3 x 3 system is solved by its cofactors a to f.
        yy, xx, tt = yy + 1e-3 * count, xx + 1e-3 * count, tt + count
        a, b, c = xx * tt - xt * xt, xt * yt - yx * tt, yx * xt - xx * yt
        d, e, f = yy * tt - yt * yt, yx * yt - yy * xt, yy * xx - yx * yx
        # Texture that only `fixed` has inflates the Hessian and shortens the steps, so a poor match scales them up.
        determinant = (yy * a + yx * b + yt * c) / (1 + 6 * max(0.0, cost / count - 0.4))
        step_y, step_x = (a * by_y + b * by_x + c * by_t) / determinant, (b * by_y + d * by_x + e * by_t) / determinant
        step_t = (c * by_y + e * by_x + f * by_t) / determinant
        if iteration >= 2 and abs(step_y) + abs(step_x) + abs(step_t) * width / 3 < _CONVERGED:
            break
        transform[0], transform[1], transform[2] = transform[0] - step_y, transform[1] - step_x, transform[2] - step_t
    return cost / count


@inner
def _jacobian(fixed: np.ndarray, jacobian: np.ndarray) -> None:
    """Write the derivatives (3, points) of `fixed` by y, x and rotation, on a sparse grid of points."""
    (height, width), point = fixed.shape, 0
    for y in range(2, height - 2, 3):
        for x in range(2, width - 2, 2):
            along_y, along_x = (fixed[y + 1, x] - fixed[y - 1, x]) / 2, (fixed[y, x + 1] - fixed[y, x - 1]) / 2
            jacobian[0, point], jacobian[1, point] = along_y, along_x
            jacobian[2, point] = along_y * (x - width / 2) - along_x * (y - height / 2)
            point += 1


@inner
def _residuals(fixed: np.ndarray, moving: np.ndarray, transform: np.ndarray, residuals: np.ndarray) -> None:
    """Write warped `moving` minus `fixed` at each point, or NaN outside. The shift in x is constant along a row."""
    (height, width), point, turn = fixed.shape, 0, np.float32(transform[2])
    for y in range(2, height - 2, 3):
        start_y = np.float32(y + transform[0] - transform[2] * width / 2)
        move = transform[1] - transform[2] * (y - height / 2)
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
            residuals[np.uint64(point)] = error
            point += 1


@inner
def _normal_equations(
    residuals: np.ndarray, jacobian: np.ndarray, tolerance: np.float32, lanes: np.ndarray, sums: np.ndarray
) -> None:
    """Write to `sums` the six entries of JᵀWJ, the three of JᵀWr, the total cost and the number of points."""
    lanes[:] = 0
    for first in range(0, len(residuals), _LANES):
        for lane in range(_LANES):
            point = np.uint64(first + lane)
            along_y, along_x, along_t = jacobian[0, point], jacobian[1, point], jacobian[2, point]
            inside = np.float32(not np.isnan(residuals[point]))
            error = residuals[point] if inside else np.float32(0)
            weight = inside * tolerance / (tolerance + error * error)
            wy, wx, wt = weight * along_y, weight * along_x, weight * along_t
            terms = (wy * along_y, wy * along_x, wy * along_t, wx * along_x, wx * along_t, wt * along_t)
            for number, term in enumerate((*terms, wy * error, wx * error, wt * error, inside - weight, inside)):
                lanes[number * _LANES + lane] += term
    for number in range(_SUMS):
        sums[number] = lanes[number * _LANES : (number + 1) * _LANES].sum()
