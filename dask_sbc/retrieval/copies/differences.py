"""Differences between copies that grey thumbnails do not show: in small print, in colour and in sound."""

import numpy as np
from scipy import ndimage

from dask_sbc.imaging.filters import LUMA, blur
from dask_sbc.imaging.resampling import resize
from dask_sbc.retrieval.copies.thumbnails import UnitBox

LOUDNESS_RATE = 50
"""The values of a sound track's loudness in each second."""
_DETAIL_SIDE, _FITTED_SIDE, _COLOUR_SIDE = 2048, 384, 96  # the longer side at which each is measured
_DETAIL_GREYS, _COLOUR_GREYS = 32.0, 8.0  # hard compression changes less than these
_EDGE = 0.02  # of each side. A span's box is no more precise.
_LOUDNESS_RESIDUAL, _SILENCE, _SOUND_SIGMA = 0.05, 1e-3, 2


def differ_in_colour(frames: list[np.ndarray], boxes: list[UnitBox]) -> bool:
    """Whether any part of these boxes of two RGB frames has another hue or saturation."""
    side = min(_COLOUR_SIDE, *(max(one.shape[:2]) // 4 for one in frames))  # codecs keep colour in large blocks
    ours, theirs = (rgb - (rgb @ LUMA)[..., None] for rgb in _at_one_size(frames, boxes, side))
    return _excess(*(blur(np.moveaxis(one, 2, 0), 1.5) for one in (ours, theirs))) > _COLOUR_GREYS


def differ_in_detail(pictures: list[np.ndarray], boxes: list[UnitBox]) -> bool:
    """Whether these boxes of two RGB pictures differ in any spot that the smaller can show, such as one digit."""
    ours, theirs = (rgb @ np.array(LUMA, np.float32) for rgb in _at_one_size(pictures, boxes, _DETAIL_SIDE))
    return _excess(blur(ours, 1.0), blur(_aligned(theirs, ours), 1.0)) > _DETAIL_GREYS


def loudness_of(samples: np.ndarray) -> tuple[float, float]:
    """The root mean square of some samples, and that of their steps, which rises with the pitch."""
    return float(samples.std()), float(np.diff(samples, prepend=samples[0]).std())


def is_audible(loudness: np.ndarray) -> bool:
    return bool((loudness > _SILENCE).any())


def differ_in_sound(part: np.ndarray, around: np.ndarray) -> bool:
    """Whether the loudness `part` (n, 2) lies nowhere in the longer `around`. It must agree in each second."""
    part, around = (ndimage.gaussian_filter1d(one, _SOUND_SIGMA, axis=0) for one in (part, around))
    edge = min(4 * _SOUND_SIGMA, (len(part) - 1) // 2)  # where the blur lacks what came before and after
    part = part[edge : len(part) - edge]
    lag = min(range(len(around) - len(part) + 1), key=lambda at: np.square(around[at:][: len(part)] - part).sum())
    other = around[lag:][: len(part)]
    residual, energy = ndimage.uniform_filter1d([(part - other) ** 2, (part**2 + other**2) / 2], LOUDNESS_RATE, axis=1)
    return bool((residual > _LOUDNESS_RESIDUAL * energy + _SILENCE**2).any())


def _aligned(moving: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    """Mend the error of a span's box: a scale and a shift along each axis, fitted by Gauss-Newton steps."""
    size, scale, shift = _shrunk(fixed.shape, _FITTED_SIDE), np.ones(2), np.zeros(2)
    small, target, (y, x) = resize(moving, size), resize(fixed, size), np.indices(size)
    for sigma in 4, 4, 2, 2, 1, 1:
        moved = ndimage.affine_transform(small, np.diag(scale), shift, order=1, mode="nearest")
        ours, theirs = blur(np.stack([target, moved]), sigma)
        dy, dx = np.gradient((ours + theirs) / 2)
        step = np.linalg.lstsq(np.reshape([dy * y, dx * x, dy, dx], (4, -1)).T, (ours - theirs).ravel())[0]
        scale, shift = scale + step[:2], shift + step[2:]
    shift = shift * fixed.shape / size
    return np.asarray(ndimage.affine_transform(moving, np.diag(scale), shift, order=1, mode="nearest"))


def _shrunk(size: tuple[int, ...], side: int) -> tuple[int, ...]:
    return tuple(max(8, round(length * min(1, side / max(size)))) for length in size)


def _at_one_size(frames: list[np.ndarray], boxes: list[UnitBox], side: int) -> list[np.ndarray]:
    """The boxes as float32, at the size of the smaller, with a longer side of at most `side`."""
    edges = (np.rint(np.clip(box, 0, 1) * np.repeat(one.shape[:2], 2)) for one, box in zip(frames, boxes, strict=True))
    parts = [one[int(y0) : int(y1), int(x0) : int(x1)] for one, (y0, y1, x0, x1) in zip(frames, edges, strict=True)]
    size = _shrunk(tuple(np.min([one.shape[:2] for one in parts], axis=0)), side)
    return [resize(one, size).astype(np.float32) for one in parts]


def _excess(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The largest difference between planes, beyond what a shift by one pixel would explain."""
    excess = np.abs(ours - theirs) - np.hypot(*np.gradient((ours + theirs) / 2, axis=(-2, -1)))
    y, x = (int(_EDGE * side) + 1 for side in excess.shape[-2:])
    return float(excess[..., y:-y, x:-x].max())
