"""Resampling masks of any size and number of axes to the model's grid."""

from functools import lru_cache

import numpy as np

from dask_sbc.imaging.resampling import area_weights


def stretch(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resample a mask to `shape` by area, without keeping its aspect.

    A cell is on if at least half of it is covered. If none is, the most covered cells are, so thin shapes survive.
    """
    cover = mask.astype(np.float64)
    for length in shape:  # each product moves its axis to the end
        cover = np.tensordot(cover, _overlaps(len(cover), length), (0, 0))
    enough = mask.size if 2 * cover.max() >= mask.size else max(1, cover.max())
    return 2 * cover >= enough


def centre(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Crop a mask to its foreground, scale it to fit `shape` with its aspect kept, and centre it."""
    grid = np.zeros(shape, np.bool_)
    if mask.any():
        cropped = mask[bounding_box(mask)]
        scale = min(np.divide(shape, cropped.shape))
        size = tuple(max(1, round(length * scale)) for length in cropped.shape)
        place = tuple(slice((room - used) // 2, (room + used) // 2) for room, used in zip(shape, size, strict=True))
        grid[place] = stretch(cropped, size)
    return grid


def bounding_box(mask: np.ndarray) -> tuple[slice, ...]:
    axes = range(mask.ndim)
    filled = (np.flatnonzero(mask.any(axis=tuple(other for other in axes if other != axis))) for axis in axes)
    return tuple(slice(int(where[0]), int(where[-1]) + 1) if len(where) else slice(0, 0) for where in filled)


@lru_cache(maxsize=256)
def _overlaps(old: int, new: int) -> np.ndarray:
    """The overlap (old, new) of cells along one axis, in integer units so that ties do not depend on rounding."""
    return np.rint(old * area_weights(old, new).T)
