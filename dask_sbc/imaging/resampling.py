"""Resizing and rotating arrays. Sizes are (rows, columns), and a pixel's value lies at its centre."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from dask_sbc.jit import kernel


def resize(image: np.ndarray, size: Sequence[int], extent: Sequence[float] | None = None) -> np.ndarray:
    """Resize (y, x) or (y, x, 3) bilinearly, with anti-aliasing when it shrinks.

    uint8 and uint16 keep their type, and all else becomes float32. `extent` is how many rows and columns of `image`,
    from its top left corner, fill the result; by default all. The result may be `image` itself, or read-only.

    >>> resize(np.array([[0.0, 4.0]]), (1, 4))
    array([[0., 1., 3., 4.]], dtype=float32)
    """
    if image.dtype not in (np.uint8, np.uint16):
        image = image.astype(np.float32, copy=False)
    if extent is None and image.shape[:2] == tuple(size):
        return image
    if image.dtype == np.uint16:  # Pillow has no 16-bit or floating-point RGB
        return np.rint(resize(image.astype(np.float32), size, extent)).astype(np.uint16)
    if image.dtype == np.float32 and image.ndim == 3:
        return np.dstack([resize(plane, size, extent) for plane in np.moveaxis(image, 2, 0)])
    box = None if extent is None else (0, 0, extent[1], extent[0])
    return np.asarray(Image.fromarray(image).resize((size[1], size[0]), Image.Resampling.BILINEAR, box))


def resize_nearest(maps: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resize (..., y, x) by nearest neighbour. The result may be `maps` itself."""
    if maps.shape[-2:] == tuple(size):
        return maps
    y, x = (np.arange(1, 2 * new, 2) * old // (2 * new) for old, new in zip(maps.shape[-2:], size, strict=True))
    return maps.take(y, axis=-2).take(x, axis=-1)


def rotate(frame: np.ndarray, degrees: int) -> np.ndarray:
    """Rotate an integer frame counter-clockwise about its centre. Its edges repeat into the corners."""
    if not degrees:
        return frame
    from skimage import transform  # slow to import

    return np.asarray(np.rint(transform.rotate(frame.astype(np.float32), degrees, order=3, mode="edge")), frame.dtype)


def area_weights(old: int, new: int, shift: float = 0.0) -> np.ndarray:
    """The matrix (new, old) that resizes one axis by averaging over area. Each row sums to 1.

    `shift` moves the new samples along the axis, in units of their own width. Beyond the ends, the edge repeats.

    >>> area_weights(3, 2) @ [3, 6, 9]
    array([4., 8.])
    """
    # In units of 1 / new of an old sample, unshifted borders are whole numbers, so overlaps are exact.
    borders, old_borders = (np.arange(new + 1) + shift) * old, np.arange(old + 1.0) * new
    old_borders[[0, -1]] = -np.inf, np.inf
    overlaps = np.minimum(borders[1:, None], old_borders[1:]) - np.maximum(borders[:-1, None], old_borders[:-1])
    return overlaps.clip(0) / old


def block_mean(planes: np.ndarray, factor: int = 2) -> np.ndarray:
    """Shrink (..., y, x) to float32 means over blocks of `factor` x `factor`. The edge repeats to fill the last."""
    stack = np.ascontiguousarray(planes, np.float32).reshape(-1, *planes.shape[-2:])
    small = np.zeros((len(stack), -(-stack.shape[1] // factor), -(-stack.shape[2] // factor)), np.float32)
    _shrink(stack, factor, small)
    return small.reshape(*planes.shape[:-2], *small.shape[1:])


def upsample(plane: np.ndarray, factor: int, size: Sequence[int]) -> np.ndarray:
    """Enlarge (..., y, x) bilinearly by a whole `factor`, and crop it to `size`: the way back from `block_mean`."""
    large = np.empty((*plane.shape[:-2], *size), np.float32)
    for index in np.ndindex(plane.shape[:-2]):
        _enlarge(np.ascontiguousarray(plane[index], np.float32), factor, large[index])
    return large


@kernel
def shrink_rows(plane: np.ndarray, small: np.ndarray) -> None:
    """Fill `small` with the rows of a uint8 `plane`, averaged over area, in the columns that both have."""
    old, new = len(plane), len(small)
    sums = np.empty(min(plane.shape[1], small.shape[1]), np.uint16)  # weights add up to 256, so 16 bits are enough
    for y in range(new):
        sums[:], given = 128, 0
        for source in range(y * old // new, -(-(y + 1) * old // new)):
            due = (256 * min((source + 1) * new - y * old, old) + old // 2) // old
            row, weight, given = plane[source], np.uint16(due - given), due
            for x in range(len(sums)):
                sums[x] += np.uint16(weight * np.uint16(row[x]))
        into = small[y]
        for x in range(len(sums)):
            into[x] = sums[x] >> 8


@kernel
def _shrink(planes: np.ndarray, factor: int, small: np.ndarray) -> None:
    _, height, width = planes.shape
    row, share = np.empty(small.shape[2] * factor, np.float32), np.float32(1 / factor**2)
    for plane in range(len(planes)):
        for y in range(small.shape[1]):
            row[:] = 0
            for k in range(factor):
                source = planes[plane, min(y * factor + k, height - 1)]
                for x in range(width):
                    row[x] += source[x]
            for x in range(width, len(row)):
                row[x] = row[width - 1]
            into = small[plane, y]
            if factor == 2:  # a constant stride vectorises
                for x in range(len(into)):
                    into[x] = share * (row[2 * x] + row[2 * x + 1])
            else:
                for k in range(factor):
                    for x in range(len(into)):
                        into[x] += share * row[np.uint64(x * factor + k)]


@kernel
def _enlarge(small: np.ndarray, factor: int, plane: np.ndarray) -> None:
    rows = np.empty((len(small), plane.shape[1]), np.float32)
    for x in range(plane.shape[1]):
        at = min(max((x + 0.5) / factor - 0.5, 0.0), small.shape[1] - 1.0)
        left, right, across = np.uint64(at), np.uint64(min(at + 1, small.shape[1] - 1)), np.float32(at % 1)
        for y in range(len(small)):
            rows[y, x] = small[y, left] + across * (small[y, right] - small[y, left])
    for y in range(len(plane)):
        at = min(max((y + 0.5) / factor - 0.5, 0.0), len(small) - 1.0)
        top, bottom, down = np.uint64(at), np.uint64(min(at + 1, len(small) - 1)), np.float32(at % 1)
        for x in range(plane.shape[1]):
            plane[y, x] = rows[top, x] + down * (rows[bottom, x] - rows[top, x])
