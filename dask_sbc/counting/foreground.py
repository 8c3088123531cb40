"""What differs from a fixed camera's background, once the light is taken out."""

from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from dask_sbc.jit import inner, kernel
from dask_sbc.shapes.placing import OFF, ON, UNSURE

STRONG = ON + 1
"""Foreground that differs by twice what it must. Wherever ON is asked for, this counts too."""
_BLOCKS, _STRIDE = (7, 9), 6
_BLACK = 8.0  # added to both sides of a ratio, since the darkest pixels say nothing of the light
_DARKEST_SHADOW, _SHADOW_TINT = np.float32(0.55), np.float32(0.09)


class Background(NamedTuple):
    """The empty scene (y, x, 3), and for each pixel (y, x) the difference from it that is no noise. Both are uint8."""

    picture: np.ndarray
    tolerance: np.ndarray


class Light(NamedTuple):
    """How much brighter a frame is than a picture: the product of a gain for each colour and one for each pixel."""

    colours: np.ndarray
    places: np.ndarray

    @classmethod
    def of(cls, frame: np.ndarray, picture: np.ndarray) -> "Light":
        ours, theirs = (one[::_STRIDE, ::_STRIDE] + np.float32(_BLACK) for one in (frame, picture))
        ratios = ours / theirs
        colours = _medians(ratios[::2, ::2].reshape(-1, 3).T)
        brightness = ratios @ (1 / (3 * colours))
        rows, columns = np.minimum(_BLOCKS, brightness.shape)
        height, width = len(brightness) // rows, brightness.shape[1] // columns
        blocks = brightness[: rows * height, : columns * width].reshape(rows, height, columns, width)
        # A figure can fill a block, but seldom most of nine.
        gains = ndimage.median_filter(_medians(blocks.swapaxes(1, 2).reshape(rows, columns, -1)), 3, mode="mirror")
        return cls(colours, np.asarray(Image.fromarray(gains).resize(frame.shape[1::-1], Image.Resampling.BILINEAR)))

    def taken_from(self, frame: np.ndarray) -> np.ndarray:
        """The frame as it would look in the picture's light."""
        evened = np.empty(frame.shape, np.uint8)
        _even(np.ascontiguousarray(frame), self.colours, self.places, evened)
        return evened


def _medians(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.sort(values)[..., values.shape[-1] // 2])


def foreground(frame: np.ndarray, background: Background) -> np.ndarray:
    """OFF, UNSURE, ON or STRONG for each pixel of an RGB frame of uint8.

    What is only darker may be a shadow, or a grey coat. It is UNSURE, which speaks neither for a figure nor against.
    """
    mask = np.empty(frame.shape[:2], np.uint8)
    _classify(np.ascontiguousarray(frame), *background, *Light.of(frame, background.picture), mask)
    return mask


@kernel
def _even(frame: np.ndarray, colours: np.ndarray, places: np.ndarray, evened: np.ndarray) -> None:
    black = np.float32(_BLACK)
    for y in range(len(places)):
        ours, theirs = frame[y].ravel(), evened[y].ravel()
        for x in range(places.shape[1]):
            for c in range(3):
                level = (np.float32(ours[3 * x + c]) + black) / (places[y, x] * colours[c]) - np.float32(_BLACK - 0.5)
                theirs[3 * x + c] = np.uint8(min(max(level, np.float32(0)), np.float32(255)))


@kernel
def _classify(
    frame: np.ndarray,
    picture: np.ndarray,
    tolerance: np.ndarray,
    colours: np.ndarray,
    places: np.ndarray,
    mask: np.ndarray,
) -> None:
    reds, greens, blues = colours[0], colours[1], colours[2]
    for y in range(len(mask)):
        ours, theirs = frame[y].ravel(), picture[y].ravel()
        for x in range(mask.shape[1]):
            gain = places[y, x]
            r, g, b = np.float32(ours[3 * x]), np.float32(ours[3 * x + 1]), np.float32(ours[3 * x + 2])
            red, green = _lit(theirs[3 * x], reds * gain), _lit(theirs[3 * x + 1], greens * gain)
            blue = _lit(theirs[3 * x + 2], blues * gain)
            apart = max(abs(r - red), abs(g - green), abs(b - blue))
            limit = np.float32(tolerance[y, x]) * min(max(greens * gain, np.float32(0.7)), np.float32(1.5))
            shade = (r + g + b) / (red + green + blue + np.float32(1))
            tint = max(abs(r - shade * red), abs(g - shade * green), abs(b - shade * blue))
            is_darker = (shade > _DARKEST_SHADOW) & (shade < np.float32(1))
            is_shadow = is_darker & (tint < _SHADOW_TINT * shade * max(red, green, blue))
            mask[y, x] = OFF if apart <= limit else UNSURE if is_shadow else STRONG if apart > limit + limit else ON


@inner
def _lit(level: np.uint8, gain: np.float32) -> np.float32:
    return min((np.float32(level) + np.float32(_BLACK)) * gain - np.float32(_BLACK), np.float32(255))
