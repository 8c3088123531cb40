"""Image cells of 4 x 4 pixels: colour, and the pooled strength of edges, ridges, long lines and spots."""

from collections.abc import Iterable, Iterator
from functools import cache, partial

import numpy as np

from dask_sbc.composition.features.descriptor import SearchRound, cell_grid
from dask_sbc.composition.model import Encoder
from dask_sbc.imaging.filters import LUMA, blur, blur_along, blur_zero_padded, pool_to_cells
from dask_sbc.jit import kernel

_STRIDE = 4
_DIRECTIONS = ((0, 1), (1, 1), (1, 0), (1, -1))
_POOL = 2.2
_EDGE, _RIDGE, _LINE, _SPOTS = 0.5, 0.7, 1.0, (1.0, 2.0)  # scales in pixels
_LINE_LENGTH, _LINE_WEIGHT = 5.0, 1.5
_COLOUR_WEIGHTS = (0.3, 0.8, 0.8)
_CONTRAST_CELLS, _CONTRAST_WEIGHT = 8.0, 0.2
_USUAL_CONTRAST, _MIN_CONTRAST = 0.03, 0.003
_NOISE, _STRENGTH_WEIGHT = 0.002, 0.45
_SCORE_ACROSS, _SCORE_ALONG = 0.5, 1.1  # in cells
STRIP_PIXELS, _HALO = 2**20, 24
"""A large picture is filtered in strips, which overlap by more than any filter reaches."""


class ImageDescriptor:
    """The built-in `Descriptor` for still images."""

    temporal = False
    stride = _STRIDE
    dimensions = 32
    frames_per_step = 1
    halo = 0
    taps = np.array([(0, y, x) for y in (-2, 0, 2) for x in (-2, 0, 2)], np.int32)
    rounds: tuple[SearchRound, ...] = (
        SearchRound((1, 8, 8), 1.0, 4, 2),
        SearchRound((1, 4, 4), 1.0, 4, 2),
        SearchRound((1, 2, 2), 0.5, 4, 2),
        SearchRound((1, 1, 1), 0.06, 8, 4),
        SearchRound((1, 1, 1), 0.015, 48, 16),
        SearchRound((1, 1, 1), 0.003, 256, 32),  # the score is a peak, so a miss here is a false alarm
    )
    whitening = 0.125
    overlap = 9
    work = 12

    def describe(
        self, frames: Iterable[np.ndarray], lead: int, steps: int, area: tuple[slice, ...] = np.s_[:, :]
    ) -> Iterator[np.ndarray]:
        return (_features(frame)[area] for frame in frames)

    def changing(self, cells: np.ndarray, encoder: Encoder) -> np.ndarray:
        return np.zeros(cells.shape[:3], np.bool_)

    def pool(self, surplus: np.ndarray) -> np.ndarray:
        """The maximum of four oriented blurs, since cracks and scratches are thin."""
        plane = blur_zero_padded(surplus, _SCORE_ACROSS)[0]
        return np.stack([blur_along(plane, direction, _SCORE_ALONG) for direction in _DIRECTIONS]).max(axis=0)[None]


def _features(frame: np.ndarray) -> np.ndarray:
    height, width = cell_grid(frame.shape[:2], _STRIDE)
    planes = np.empty((ImageDescriptor.dimensions, height, width), np.float32)
    rows, halo = max(32, STRIP_PIXELS // _STRIDE**2 // width), _HALO // _STRIDE
    for top in range(0, height, rows):
        first = max(0, top - halo)
        for plane, pooled in zip(planes, _pooled(frame[first * _STRIDE : (top + rows + halo) * _STRIDE]), strict=False):
            plane[top : top + rows] = pooled[top - first :][:rows]
    # Dividing by the square root of the local contrast evens out the light, and still tells rough from smooth.
    strengths = planes[len(_COLOUR_WEIGHTS) : -1]
    contrast = blur(strengths[: 2 * len(_DIRECTIONS)].mean(axis=0) * np.float32(np.pi / 2), _CONTRAST_CELLS)
    gain = np.sqrt(_USUAL_CONTRAST / (contrast + _MIN_CONTRAST))
    for strength in strengths:
        strength[:] = _STRENGTH_WEIGHT * np.sqrt(strength * gain + _NOISE)
    planes[-1] = _STRENGTH_WEIGHT * np.sqrt(contrast + _NOISE) * _CONTRAST_WEIGHT
    return np.ascontiguousarray(planes.transpose(1, 2, 0))


def _pooled(frame: np.ndarray) -> Iterator[np.ndarray]:
    """Yield planes of cells: three of mean colour, then the positive and the negative part of each filter response."""
    channels = np.ascontiguousarray(frame.transpose(2, 0, 1))
    if frame.shape[0] % _STRIDE or frame.shape[1] % _STRIDE:
        channels = np.pad(channels, [(0, 0), (0, -frame.shape[0] % _STRIDE), (0, -frame.shape[1] % _STRIDE)], "edge")
    red, green, blue = channels * np.float32(1 / np.iinfo(frame.dtype).max)
    luma = LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue
    for weight, colour in zip(_COLOUR_WEIGHTS, (luma, red - luma, blue - luma), strict=True):
        yield weight * pool_to_cells(colour, _POOL, _STRIDE)
    for response in _responses(luma):
        # The two signs of a response are pooled apart, so that a dark line differs from a bright one.
        signed, size = pool_to_cells(response, _POOL, _STRIDE), pool_to_cells(np.abs(response), _POOL, _STRIDE)
        yield from (np.maximum(size + signed, 0) / 2, np.maximum(size - signed, 0) / 2)


def _responses(luma: np.ndarray) -> Iterator[np.ndarray]:
    """Yield signed responses to edges, ridges, lines and spots, each in units of the pattern's contrast."""
    padded = np.pad(blur(luma, _EDGE), 1, "edge")
    along_y, along_x = padded[2:, 1:-1] - padded[:-2, 1:-1], padded[1:-1, 2:] - padded[1:-1, :-2]
    yield from (along_x, (along_x + along_y) * 0.5**0.5, along_y, (along_x - along_y) * 0.5**0.5)
    blurred = cache(partial(blur, luma))
    yield from _curvatures(blurred(_RIDGE), _RIDGE)
    for direction, curvature in zip(_DIRECTIONS, _curvatures(blurred(_LINE), _LINE), strict=True):
        yield _LINE_WEIGHT * blur_along(curvature, direction, _LINE_LENGTH)
    for sigma in _SPOTS:
        yield blurred(sigma) - blurred(3 * sigma)


def _curvatures(blurred: np.ndarray, sigma: float) -> np.ndarray:
    """The second derivative across each of the directions."""
    curvatures = np.empty((len(_DIRECTIONS), *blurred.shape), np.float32)
    _second_derivatives(np.pad(blurred * (2 * sigma**2), 1, "edge"), curvatures)
    return curvatures


@kernel
def _second_derivatives(padded: np.ndarray, curvatures: np.ndarray) -> None:
    two, half, quarter = np.float32(2), np.float32(0.5), np.float32(0.25)
    for y in range(curvatures.shape[1]):
        for x in range(curvatures.shape[2]):
            curvatures[0, y, x] = padded[y + 2, x + 1] + padded[y, x + 1] - two * padded[y + 1, x + 1]
        for x in range(curvatures.shape[2]):
            curvatures[2, y, x] = padded[y + 1, x + 2] + padded[y + 1, x] - two * padded[y + 1, x + 1]
        for x in range(curvatures.shape[2]):
            curvatures[3, y, x] = quarter * (padded[y + 2, x + 2] + padded[y, x] - padded[y + 2, x] - padded[y, x + 2])
        for x in range(curvatures.shape[2]):
            mean, xy = half * (curvatures[2, y, x] + curvatures[0, y, x]), curvatures[3, y, x]
            curvatures[1, y, x], curvatures[3, y, x] = mean - xy, mean + xy
