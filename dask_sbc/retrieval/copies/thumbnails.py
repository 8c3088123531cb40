"""Small grey pictures of footage, and resampling them. Places in a picture are shares of its sides, from 0 to 1."""

from typing import NamedTuple, Protocol

import numpy as np

BLUR = 0.8
"""The standard deviation of a thumbnail's blur, in its pixels."""
CHANGE_SECONDS = 0.24
"""What changes is the difference between pictures so far apart. Over less, a codec's jerks would outweigh it."""
_PIXEL_BLUR = 0.3  # that of a frame that was scaled down by averaging
_FLAT = 6
_BAR_SHARE = 0.7  # a logo or subtitles may lie on a bar
_MIN_BAR = 0.015


class Box(NamedTuple):
    """A part of a picture. It may reach past the picture's edges."""

    top: float = 0.0
    bottom: float = 1.0
    left: float = 0.0
    right: float = 1.0

    @property
    def area(self) -> float:
        return max(self.bottom - self.top, 0) * max(self.right - self.left, 0)

    def part(self, inner: "Box") -> "Box":
        """The place of a part that is given in shares of this box."""
        height, width = self.bottom - self.top, self.right - self.left
        return Box(*(self.top + height * y for y in inner[:2]), *(self.left + width * x for x in inner[2:]))

    def inverse(self) -> "Box":
        """The whole picture, in shares of this box."""
        height, width = self.bottom - self.top, self.right - self.left
        return Box(-self.top / height, (1 - self.top) / height, -self.left / width, (1 - self.left) / width)

    def within(self, other: "Box") -> "Box":
        top, left = max(self.top, other.top), max(self.left, other.left)
        return Box(top, min(self.bottom, other.bottom), left, min(self.right, other.right))

    def flipped(self) -> "Box":
        return Box(self.top, self.bottom, 1 - self.right, 1 - self.left)


class Frames(NamedTuple):
    """Sharp grey frames (t, y, x) of uint8, each shown from its time on. `times` has the end of the last one too."""

    pictures: np.ndarray
    times: np.ndarray

    @property
    def period(self) -> float:
        return float(self.times[-1] - self.times[0]) / len(self.pictures)

    def flipped(self) -> "Frames":
        return Frames(self.pictures[:, :, ::-1], self.times)

    def at(self, times: np.ndarray, blur: float) -> np.ndarray:
        """The pictures at these ascending times, as float32, blurred over `blur` seconds."""
        reach = 2.5 * blur + self.period
        first, end = np.searchsorted(self.times[:-1], [times[0] - reach, times[-1] + reach])
        first = min(first, len(self.pictures) - 1)
        end = max(end, first + 1)
        weights = gaussian_weights(times, self.times[first:end], blur)
        near = self.pictures[first:end].astype(np.float32)
        return np.asarray(weights @ near.reshape(len(near), -1)).reshape(len(times), *near.shape[1:])


class Pictures(Protocol):
    """Pictures (t, y, x) of uint8. They may lie elsewhere, and be loaded only as they are sliced along time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, steps: slice, /) -> np.ndarray: ...


class Thumbnails(NamedTuple):
    """Blurred grey pictures, `period` seconds apart from `start` on and blurred over `blur` seconds."""

    pictures: Pictures
    start: float
    period: float
    blur: float

    @property
    def size(self) -> tuple[int, int]:
        return self.pictures.shape[1], self.pictures.shape[2]

    @property
    def end(self) -> float:
        """The time of the last picture."""
        return self.start + (len(self.pictures) - 1) * self.period

    def at(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The pictures at these ascending times by cubic interpolation, as float32, and their change in a second."""
        steps = np.clip((times - self.start) / self.period, 0, len(self.pictures) - 1)
        first, end = int(steps[0]) - 1, int(steps[-1]) + 3
        offset = steps[:, None] - np.arange(first, end)
        far = np.minimum(np.abs(offset), 2)
        weights = np.where(far < 1, (1.5 * far - 2.5) * far**2 + 1, ((2.5 - 0.5 * far) * far - 4) * far + 2)
        slopes = np.where(far < 1, (4.5 * far - 5) * far, (5 - 1.5 * far) * far - 4) * np.sign(offset) / self.period
        near = np.asarray(self.pictures[max(first, 0) : end])
        near = near[np.clip(np.arange(first, end) - max(first, 0), 0, len(near) - 1)].astype(np.float32)
        both = np.concatenate([weights, slopes]).astype(np.float32) @ near.reshape(len(near), -1)
        pictures, changes = both.reshape(2, len(times), *near.shape[1:])
        return pictures, changes


def gaussian_weights(places: np.ndarray, samples: np.ndarray, blur: float) -> np.ndarray:
    """Weights (places, samples) whose rows sum to 1. Far from every sample, the nearest stands in."""
    exponents = -0.5 * ((places[:, None] - samples) / blur) ** 2
    exponents -= exponents.max(axis=1, keepdims=True)
    weights = np.exp(np.maximum(exponents, -30), dtype=np.float32)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def axis_weights(pixels: int, low: float, high: float, size: int, own_blur: float = _PIXEL_BLUR) -> np.ndarray:
    """Weights (size, pixels) that take one axis of a picture, which lies from `low` to `high`, to a thumbnail's."""
    scale = pixels / (size * (high - low))
    blur = np.sqrt(max((BLUR * scale) ** 2 - own_blur**2, 0.5**2))
    return gaussian_weights((np.arange(size) + 0.5 - low * size) * scale - 0.5, np.arange(pixels), blur)


def shrunk(pictures: np.ndarray, box: Box, size: tuple[int, int], own_blur: float = _PIXEL_BLUR) -> np.ndarray:
    """Pictures (..., y, x) that lie in `box` of a thumbnail of this size, as that thumbnail would show them."""
    rows = axis_weights(pictures.shape[-2], box.top, box.bottom, size[0], own_blur)
    columns = axis_weights(pictures.shape[-1], box.left, box.right, size[1], own_blur)
    return np.asarray(rows @ (pictures @ columns.T))


def as_bytes(pictures: np.ndarray) -> np.ndarray:
    return np.asarray(np.rint(pictures).clip(0, 255), np.uint8)


def picture_box(picture: np.ndarray) -> Box:
    """The box inside a picture's bars, which are flat, darker than most of it, and on opposite sides."""
    level = np.median(picture[[0, 0, -1, -1], [0, -1, 0, -1]])
    is_bar = np.abs(picture - level) <= _FLAT
    if np.count_nonzero(picture < level - _FLAT) > 0.2 * np.count_nonzero(~is_bar):
        return Box()
    edges: list[float] = []
    for axis in (1, 0):
        inside, size = np.flatnonzero(is_bar.mean(axis=axis) < _BAR_SHARE), picture.shape[1 - axis]
        # Bars are equal, and a picture's own dark edge only looks like more of one.
        bar = min(inside[0], size - 1 - inside[-1]) / size if len(inside) > size // 8 else 0.0
        edges += [bar, 1 - bar] if bar > _MIN_BAR else [0.0, 1.0]
    return Box(*map(float, edges))
