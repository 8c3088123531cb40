"""Foreground blobs in the frames of a fixed camera."""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy import ndimage
from skimage.measure import label, regionprops

from dask_sbc.media.pixels import to_bytes

_BRUSH = 3  # pixels; narrower gaps are closed, and narrower specks and wires removed


def background_of(frames: Iterable[np.ndarray]) -> np.ndarray:
    """Each pixel's median over the frames, which is the background wherever that shows more than half of the time."""
    stack = np.stack([to_bytes(frame) for frame in frames], axis=-1)
    stack.sort(axis=-1, kind="stable")
    return stack[..., stack.shape[-1] // 2].copy()


def find_blobs(
    frame: np.ndarray, background: np.ndarray, threshold: float, min_area: float
) -> Iterator[tuple[np.ndarray, tuple[int, int, int, int]]]:
    """Each blob's mask within its box, and the box (y0, x0, y1, x1). Blobs that the frame's edge cuts are left out."""
    frame = to_bytes(frame)
    change = np.maximum(frame, background) - np.minimum(frame, background)
    largest = np.maximum(np.maximum(change[..., 0], change[..., 1]), change[..., 2])
    cleaned = ndimage.grey_opening(ndimage.grey_closing(largest > threshold, _BRUSH), _BRUSH)
    for blob in regionprops(label(cleaned)):
        y0, x0, y1, x1 = blob.bbox
        if min(y0, x0) > 0 and y1 < cleaned.shape[0] and x1 < cleaned.shape[1] and blob.area >= min_area:
            yield blob.image, blob.bbox
