"""Thumbnails: small, blurred grey frames, which can be resampled to any crop and speed."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_BLUR = 0.8  # the standard deviation of a thumbnail's blur, in its pixels
_PIXEL_BLUR = 0.3  # the same for a frame that was scaled down by averaging
_FLAT = 6  # grey levels by which a bar may vary
_BAR_SHARE = 0.7  # a logo or subtitles may lie on a bar
_MIN_BAR = 0.015


class UnitBox(NamedTuple):
    """A box in normalised coordinates, in which the picture spans 0 to 1. It may reach past the picture's edges."""

    top: float = 0.0
    bottom: float = 1.0
    left: float = 0.0
    right: float = 1.0

    @property
    def area(self) -> float:
        return max(self.bottom - self.top, 0) * max(self.right - self.left, 0)

    def compose(self, inner: "UnitBox") -> "UnitBox":
        """Map a box from coordinates relative to this one into the picture's coordinates."""
        height, width = self.bottom - self.top, self.right - self.left
        return UnitBox(*(self.top + height * y for y in inner[:2]), *(self.left + width * x for x in inner[2:]))

    def inverse(self) -> "UnitBox":
        """The whole picture, in coordinates relative to this box."""
        height, width = self.bottom - self.top, self.right - self.left
        return UnitBox(-self.top / height, (1 - self.top) / height, -self.left / width, (1 - self.left) / width)

    def intersection(self, other: "UnitBox") -> "UnitBox":
        top, left = max(self.top, other.top), max(self.left, other.left)
        return UnitBox(top, min(self.bottom, other.bottom), left, min(self.right, other.right))


class GreyFrames(NamedTuple):
    """Grey frames (t, y, x) of uint8. `times` (t + 1,) holds the start of each, and the end of the last."""

    pictures: np.ndarray
    times: np.ndarray

    @property
    def period(self) -> float:
        return float(self.times[-1] - self.times[0]) / len(self.pictures)

    def at(self, times: np.ndarray, blur: float) -> np.ndarray:
        """The float32 pictures at ascending `times`, under a temporal Gaussian blur of `blur` seconds."""
        reach = 2.5 * blur + self.period
        first, end = np.searchsorted(self.times[:-1], [times[0] - reach, times[-1] + reach])
        first = min(first, len(self.pictures) - 1)
        end = max(end, first + 1)
        weights = _gaussian_weights(times, self.times[first:end], blur)
        near = self.pictures[first:end].astype(np.float32)
        return np.asarray(weights @ near.reshape(len(near), -1)).reshape(len(times), *near.shape[1:])


class ThumbnailGrid(NamedTuple):
    """How an item is sampled: `steps` thumbnails of `size`, every `period` seconds from `start` on.

    `blur` is the standard deviation of their temporal blur, in seconds.
    """

    steps: int
    size: tuple[int, int]
    start: float
    period: float
    blur: float

    @property
    def end(self) -> float:
        """The time of the last thumbnail."""
        return self.start + (self.steps - 1) * self.period


class Thumbnails(NamedTuple):
    """An item's thumbnails, loaded on demand: `read(start, stop)` returns those steps as uint8 (t, y, x)."""

    grid: ThumbnailGrid
    read: Callable[[int, int], np.ndarray]

    def at(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The float32 pictures at ascending `times`, by cubic interpolation, and their derivatives per second."""
        grid = self.grid
        steps = np.clip((times - grid.start) / grid.period, 0, grid.steps - 1)
        first, end = int(steps[0]) - 1, int(steps[-1]) + 3
        offset = steps[:, None] - np.arange(first, end)
        far = np.minimum(np.abs(offset), 2)
        weights = np.where(far < 1, (1.5 * far - 2.5) * far**2 + 1, ((2.5 - 0.5 * far) * far - 4) * far + 2)
        slopes = np.where(far < 1, (4.5 * far - 5) * far, (5 - 1.5 * far) * far - 4) * np.sign(offset) / grid.period
        near = self.read(max(first, 0), min(end, grid.steps))
        near = near.take(np.arange(first, end) - max(first, 0), axis=0, mode="clip").astype(np.float32)
        both = np.concatenate([weights, slopes]).astype(np.float32) @ near.reshape(len(near), -1)
        pictures, derivatives = both.reshape(2, len(times), *near.shape[1:])
        return pictures, derivatives


def _gaussian_weights(positions: np.ndarray, samples: np.ndarray, blur: float) -> np.ndarray:
    """Weights (positions, samples) whose rows sum to 1. Far from all samples, the nearest gets all the weight."""
    exponents = -0.5 * ((positions[:, None] - samples) / blur) ** 2
    exponents -= exponents.max(axis=1, keepdims=True)
    weights = np.exp(np.maximum(exponents, -30), dtype=np.float32)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def to_thumbnails(
    pictures: np.ndarray, box: UnitBox, size: tuple[int, int], input_blur: float = _PIXEL_BLUR
) -> np.ndarray:
    """Resample pictures (..., y, x) into `box` of thumbnails of `size`, with a thumbnail's Gaussian blur.

    `input_blur` is the blur that the pictures already have, in their own pixels.
    """

    def weights(pixels: int, low: float, high: float, side: int) -> np.ndarray:
        scale = pixels / (side * (high - low))
        blur = np.sqrt(max((_BLUR * scale) ** 2 - input_blur**2, 0.5**2))
        return _gaussian_weights((np.arange(side) + 0.5 - low * side) * scale - 0.5, np.arange(pixels), blur)

    rows = weights(pictures.shape[-2], box.top, box.bottom, size[0])
    columns = weights(pictures.shape[-1], box.left, box.right, size[1])
    return np.asarray(rows @ (pictures @ columns.T))


def as_bytes(pictures: np.ndarray) -> np.ndarray:
    return np.asarray(np.rint(pictures).clip(0, 255), np.uint8)


def content_box(picture: np.ndarray) -> UnitBox:
    """The box inside a picture's letterbox bars, which are flat, darker than most of it, and on opposite sides."""
    level = np.median(picture[[0, 0, -1, -1], [0, -1, 0, -1]])
    is_bar = np.abs(picture - level) <= _FLAT
    if np.count_nonzero(picture < level - _FLAT) > 0.2 * np.count_nonzero(~is_bar):
        return UnitBox()
    edges: list[float] = []
    for axis in (1, 0):
        inside, size = np.flatnonzero(is_bar.mean(axis=axis) < _BAR_SHARE), picture.shape[1 - axis]
        # Opposite bars are equally wide, so any excess of one is a dark edge of the content.
        bar = min(inside[0], size - 1 - inside[-1]) / size if len(inside) > size // 8 else 0.0
        edges += [bar, 1 - bar] if bar > _MIN_BAR else [0.0, 1.0]
    return UnitBox(*map(float, edges))
