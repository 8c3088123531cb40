"""Separable filters on float32 planes, whose edges repeat. They are several times faster than SciPy's."""

from functools import cache

import numpy as np

from dask_sbc.jit import kernel

LUMA = (0.299, 0.587, 0.114)


@cache
def gaussian_taps(sigma: float) -> np.ndarray:
    radius = max(1, int(2.5 * sigma + 0.25))
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return (taps / taps.sum()).astype(np.float32)


def blur(planes: np.ndarray, sigma: float) -> np.ndarray:
    """A Gaussian blur of (..., y, x)."""
    return _filter(planes, gaussian_taps(sigma), 1)


def pool_to_cells(planes: np.ndarray, sigma: float, stride: int) -> np.ndarray:
    """The mean over each cell of (..., y, x), after a Gaussian blur. The sides must be whole cells."""
    return _filter(planes, _cell_taps(sigma, stride), stride)


@cache
def _cell_taps(sigma: float, stride: int) -> np.ndarray:
    return np.convolve(gaussian_taps(sigma), np.full(stride, 1 / stride, np.float32))


def _filter(planes: np.ndarray, taps: np.ndarray, stride: int) -> np.ndarray:
    stack = np.ascontiguousarray(planes, np.float32).reshape(-1, *planes.shape[-2:])
    filtered = np.empty((len(stack), stack.shape[1] // stride, stack.shape[2] // stride), np.float32)
    _correlate(stack, taps, stride, filtered)
    return filtered.reshape(*planes.shape[:-2], *filtered.shape[1:])


@kernel
def _correlate(planes: np.ndarray, taps: np.ndarray, stride: int, filtered: np.ndarray) -> None:
    _, height, width = planes.shape
    margin = (len(taps) - stride) // 2
    row = np.empty(-(-(width + 2 * margin) // stride) * stride, np.float32)
    phases = row.reshape(1, -1) if stride == 1 else np.empty((stride, len(row) // stride), np.float32)
    # Unsigned indexes need no test for wrapping round, which would keep these loops from vectorising.
    left = np.uint64(margin)
    for plane in range(len(planes)):
        for y in range(filtered.shape[1]):
            for x in range(len(row)):
                row[x] = 0
            for k in range(len(taps)):
                source, weight = np.uint64(min(max(y * stride + k - margin, 0), height - 1)), taps[k]
                for x in range(width):
                    row[np.uint64(x) + left] += weight * planes[plane, source, x]
            for x in range(margin):
                row[x], row[margin + width + x] = row[margin], row[margin + width - 1]
            for x in range(filtered.shape[2]):
                filtered[plane, y, x] = 0
            if stride > 1:  # dealt into phases, the pixels under one tap lie side by side
                for phase in range(stride):
                    for x in range(len(row) // stride):
                        phases[phase, x] = row[np.uint64(x * stride + phase)]
            for k in range(len(taps)):
                weight, phase, ahead = taps[k], k % stride, np.uint64(k // stride)
                for x in range(filtered.shape[2]):
                    filtered[plane, y, x] += weight * phases[phase, np.uint64(x) + ahead]


def blur_along(plane: np.ndarray, step: tuple[int, int], sigma: float) -> np.ndarray:
    """A Gaussian blur of (y, x) along the direction `step` (dy, dx) alone. `sigma` is in pixels.

    Beyond the edges it takes zeros: a repeated edge would draw lines that are not there.
    """
    taps = gaussian_taps(sigma / float(np.hypot(*step)))
    blurred = np.zeros(plane.shape, np.float32)
    _add_shifted(np.ascontiguousarray(plane, np.float32), step[0], step[1], taps, blurred)
    return blurred


@kernel
def _add_shifted(plane: np.ndarray, step_y: int, step_x: int, taps: np.ndarray, total: np.ndarray) -> None:
    height, width = plane.shape
    for y in range(height):
        for k in range(len(taps)):
            source, dx = y + (k - len(taps) // 2) * step_y, (k - len(taps) // 2) * step_x
            if 0 <= source < height:
                into, out_of, weight = total[y, max(0, -dx) :], plane[source, max(0, dx) :], taps[k]
                for x in range(width - abs(dx)):
                    into[x] += weight * out_of[x]


def pool_frames(surplus: np.ndarray, sigma: float) -> np.ndarray:
    """Blur each frame of (t, y, x) with nothing irregular beyond its edges.

    Mirroring the edges would count their cells twice, and put most false alarms there.
    """
    return blur(np.pad(surplus, [(0, 0), (1, 1), (1, 1)]), sigma)[:, 1:-1, 1:-1]
