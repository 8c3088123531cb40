"""Gaussian blurs and dilation. The blurs work on float32 planes, and are faster than SciPy's and OpenCV's."""

import math
from functools import cache

import numpy as np

from dask_sbc.jit import inner, kernel

LUMA = (0.299, 0.587, 0.114)


def interleaved_rows(frame: np.ndarray) -> np.ndarray:
    """Reshape a frame (y, x, 3) to (y, 3 * x), writable and C-ordered, so that kernels compile for one layout."""
    return (frame if frame.flags.carray else frame.copy()).reshape(len(frame), -1)


@cache
def gaussian_taps(sigma: float) -> np.ndarray:
    """The normalised 1-D Gaussian kernel, cut off at about 2.5 `sigma`."""
    radius = max(1, int(2.5 * sigma + 0.25))
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return (taps / taps.sum()).astype(np.float32)


def blur(planes: np.ndarray, sigma: float) -> np.ndarray:
    """Blur each plane of (..., y, x) with a Gaussian of `sigma` pixels. The edges repeat."""
    return _filter(planes, gaussian_taps(sigma), 1)


def pool_to_cells(planes: np.ndarray, sigma: float, stride: int) -> np.ndarray:
    """Blur (..., y, x), then average over cells of `stride` x `stride` pixels. The sides must be whole cells."""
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
    """Apply `taps` along y and then x, keeping every `stride`-th result."""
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
            _weighted_sums(pixels, down, taps, row, np.uint64(margin), np.uint64(width))
            for x in range(margin):
                row[x], row[margin + width + x] = row[margin], row[margin + width - 1]
            if stride > 1:  # polyphase order makes the pixels under each tap contiguous
                for phase in range(stride):
                    for x in range(len(row) // stride):
                        phases[np.uint64(phase * (len(row) // stride) + x)] = row[np.uint64(x * stride + phase)]
            first = (plane * filtered.shape[1] + y) * filtered.shape[2]
            _weighted_sums(phases, across, taps, results, np.uint64(first), np.uint64(filtered.shape[2]))


@inner
def _weighted_sums(
    values: np.ndarray, starts: np.ndarray, taps: np.ndarray, sums: np.ndarray, first: np.uint64, count: np.uint64
) -> None:
    """sums[first + x] = Σ taps[k] · values[starts[k] + x] for x < `count`. There are at least three taps.

    Unsigned indexes spare numba's check for negative ones, which would keep these loops from vectorising.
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
    """Blur (y, x) with a 1-D Gaussian of `sigma` pixels along the direction `step` (dy, dx).

    It pads with zeros, since a repeated edge would draw lines that are not there.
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
    """A softplus, width · log2(1 + 2^(values / width)): a smooth max(values, 0) that keeps their order."""
    # NumPy vectorises exp and log on more processors than exp2, log2 and logaddexp2.
    scale = width / math.log(2)
    return np.maximum(values, 0) + scale * np.log(1 + np.exp(np.abs(values) / -scale))


def rounded_bits(bits: np.ndarray) -> np.ndarray:
    """Round a map to 64ths of a bit. Finer steps mean nothing, and do not compress."""
    return np.rint(bits * 64) / np.float32(64)


def blur_zero_padded(scores: np.ndarray, sigma: float) -> np.ndarray:
    """Blur each plane of scores (t, y, x), with zeros beyond its edges.

    Mirroring the edges would count their cells twice, and put most false alarms there.
    """
    return blur(np.pad(scores, [(0, 0), (1, 1), (1, 1)]), sigma)[:, 1:-1, 1:-1]
