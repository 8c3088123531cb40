"""Separable filters on float32 planes, whose edges repeat. They are several times faster than SciPy's."""

import math
from functools import cache

import numpy as np

from dask_sbc.jit import inner, kernel

LUMA = (0.299, 0.587, 0.114)


def rows_of(frame: np.ndarray) -> np.ndarray:
    """A frame (y, x, 3) as rows of interleaved RGB, in the one layout that kernels are compiled for."""
    return (frame if frame.flags.carray else frame.copy()).reshape(len(frame), -1)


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
    phases = row if stride == 1 else np.empty_like(row)
    down, across = np.empty(len(taps), np.uint64), np.empty(len(taps), np.uint64)
    for k in range(len(taps)):
        across[k] = k % stride * (len(row) // stride) + k // stride
    pixels, results = planes.ravel(), filtered.ravel()
    for plane in range(len(planes)):
        for y in range(filtered.shape[1]):
            for k in range(len(taps)):
                down[k] = (plane * height + min(max(y * stride + k - margin, 0), height - 1)) * width
            _weigh(pixels, down, taps, row, np.uint64(margin), np.uint64(width))
            for x in range(margin):
                row[x], row[margin + width + x] = row[margin], row[margin + width - 1]
            if stride > 1:  # dealt into phases, the pixels under one tap lie side by side
                for phase in range(stride):
                    for x in range(len(row) // stride):
                        phases[np.uint64(phase * (len(row) // stride) + x)] = row[np.uint64(x * stride + phase)]
            first = (plane * filtered.shape[1] + y) * filtered.shape[2]
            _weigh(phases, across, taps, results, np.uint64(first), np.uint64(filtered.shape[2]))


@inner
def _weigh(
    values: np.ndarray, starts: np.ndarray, taps: np.ndarray, sums: np.ndarray, first: np.uint64, count: np.uint64
) -> None:
    """Write `count` sums from `first` on, of the runs of values at `starts`. There are three taps or more.

    Unsigned indexes need no test for wrapping round, which would keep these loops from vectorising.
    """
    a, b, c, u, v, w = starts[0], starts[1], starts[2], taps[0], taps[1], taps[2]
    for x in range(count):
        sums[first + x] = u * values[a + x] + v * values[b + x] + w * values[c + x]
    for k in range(4, len(taps), 2):
        a, b, u, v = starts[k - 1], starts[k], taps[k - 1], taps[k]
        for x in range(count):
            sums[first + x] = sums[first + x] + u * values[a + x] + v * values[b + x]
    if len(taps) % 2 == 0:
        a, u = starts[-1], taps[-1]
        for x in range(count):
            sums[first + x] += u * values[a + x]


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


def dilate(mask: np.ndarray, radius: int = 1) -> np.ndarray:
    """Dilate each plane of a boolean (..., y, x) by a square of 2 * `radius` + 1 pixels.

    >>> dilate(np.array([[True, False, False]]))
    array([[ True,  True, False]])
    """
    padded = np.zeros((*mask.shape[:-2], mask.shape[-2] + radius, mask.shape[-1] + radius), bool)
    padded[..., : mask.shape[-2], : mask.shape[-1]] = mask
    flat = padded.ravel()  # long runs are fast, and the padding keeps rows and planes apart
    for stride in 1, padded.shape[-1]:
        before = flat.copy()
        for step in range(stride, (radius + 1) * stride, stride):
            flat[step:] |= before[:-step]
            flat[:-step] |= before[step:]
    return padded[..., : mask.shape[-2], : mask.shape[-1]]


def soft_floor(values: np.ndarray, width: float) -> np.ndarray:
    """width · log2(1 + 2^(values / width)): the values, bent so that they stay above 0 and keep their order."""
    # NumPy vectorises exp and log on more processors than exp2, log2 and logaddexp2.
    scale = width / math.log(2)
    return np.asarray(np.maximum(values, 0) + scale * np.log(1 + np.exp(np.abs(values) / -scale)))


def pool_frames(surplus: np.ndarray, sigma: float) -> np.ndarray:
    """Blur each frame of (t, y, x) with nothing irregular beyond its edges.

    Mirroring the edges would count their cells twice, and put most false alarms there.
    """
    return blur(np.pad(surplus, [(0, 0), (1, 1), (1, 1)]), sigma)[:, 1:-1, 1:-1]
