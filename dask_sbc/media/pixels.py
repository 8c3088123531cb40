"""Converting decoded pixels of any type, channel count and orientation to upright RGB."""

from typing import NamedTuple

import numpy as np

from dask_sbc.errors import SbcError

_OVERSHOOT = 0.25  # filters and added noise leave floats a little outside 0..1
_TWELVE_BITS = 4096


def to_rgb(pixels: np.ndarray, value_range: tuple[float, float] | None, url: str, background: float = 0) -> np.ndarray:
    """Convert (y, x) or (y, x, 1 to 4) to (y, x, 3) of uint8 or uint16.

    Transparency is composited over the grey level `background`, from 0 for black to 1 for white.
    """
    stored = pixels.reshape(*pixels.shape[:2], -1)
    pixels = _to_unsigned(stored, value_range, url)
    if pixels.shape[2] in (2, 4):
        alpha = (stored if stored.dtype.kind == "u" and stored.itemsize <= 2 else pixels)[..., -1:]
        opacity, grey = alpha / np.float32(np.iinfo(alpha.dtype).max), background * np.iinfo(pixels.dtype).max
        pixels = np.rint(pixels[..., :-1] * opacity + grey * (1 - opacity)).astype(pixels.dtype)
    return np.repeat(pixels, 3, axis=2) if pixels.shape[2] == 1 else pixels


def is_16_bit(dtype: np.dtype) -> bool:
    """Whether it is an integer of 16 bits. Few cameras fill those, so their values do not say what is white."""
    return dtype.kind in "ui" and dtype.itemsize == 2


def range_warning(pixels: np.ndarray) -> str | None:
    """A warning if 16-bit pixels use only 12 bits or fewer, else None. They may be 12-bit data, or just dark."""
    if is_16_bit(pixels.dtype) and 0 < pixels.max() < _TWELVE_BITS:
        return (
            f"fills little of its 16 bits, and is read from {np.iinfo(pixels.dtype).min} to "
            f"{np.iinfo(pixels.dtype).max}; for 12-bit data pass --value-range 0 4095"
        )
    return None


def at_depth(rgb: np.ndarray, bits: int) -> np.ndarray:
    """Convert a frame to 8 or 16 `bits` a channel."""
    if 8 * rgb.itemsize == bits:
        return rgb
    return rgb * np.uint16(257) if bits == 16 else to_bytes(rgb)


def to_bytes(rgb: np.ndarray) -> np.ndarray:
    """Convert a frame to uint8."""
    return rgb if rgb.dtype == np.uint8 else (rgb >> 8).astype(np.uint8)


def _to_unsigned(pixels: np.ndarray, value_range: tuple[float, float] | None, url: str) -> np.ndarray:
    """Scale pixels to uint8 or uint16 from a fixed range, never from each picture's own minimum and maximum."""
    kind, width = pixels.dtype.kind, pixels.dtype.itemsize
    if kind not in "buif":
        raise SbcError(f"{url}: holds {pixels.dtype}, and pixels must be real numbers")
    if kind == "f" and not np.isfinite(pixels).all():
        raise SbcError(f"{url}: holds NaN or infinite values; replace them first")
    if value_range is None:
        if kind == "u" and width <= 2:
            return pixels.astype(f"u{width}", copy=False)
        if kind == "b":
            return np.where(pixels, np.uint8(255), np.uint8(0))
        value_range = _default_range(pixels, url)
    low, high = value_range
    scaled = (pixels.astype(np.float64) - low) * (65535 / (high - low))
    return np.rint(np.clip(scaled, 0, 65535)).astype(np.uint16)


def _default_range(pixels: np.ndarray, url: str) -> tuple[float, float]:
    if pixels.dtype.kind == "i" and pixels.dtype.itemsize <= 2:
        return np.iinfo(pixels.dtype).min, np.iinfo(pixels.dtype).max
    high, slack = (1, _OVERSHOOT) if pixels.dtype.kind == "f" else (255, 0)
    if pixels.min() < -slack or pixels.max() > high + slack:
        raise SbcError(
            f"{url}: {pixels.dtype} values run from {pixels.min():g} to {pixels.max():g}, not from 0 to {high}; "
            "name black and white with --value-range"
        )
    return 0, high


class Orientation(NamedTuple):
    """How to rotate or mirror a stored picture for display: swap the axes, then reverse either of the new ones."""

    swap: bool = False
    flip_y: bool = False
    flip_x: bool = False

    @classmethod
    def of_exif(cls, tag: object) -> "Orientation":
        return cls(tag in (5, 6, 7, 8), tag in (3, 4, 7, 8), tag in (2, 3, 6, 7))

    @classmethod
    def of_matrix(cls, matrix: np.ndarray) -> "Orientation":
        """From a video's 3x3 display matrix, to the nearest quarter turn."""
        a, b, _, c, d = matrix.tolist()[:5]
        return cls(True, b < 0, c < 0) if abs(b) > abs(a) else cls(False, d < 0, a < 0)

    def size(self, size: tuple[int, int]) -> tuple[int, int]:
        return size[::-1] if self.swap else size

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        pixels = pixels.swapaxes(0, 1) if self.swap else pixels
        return pixels[:: -1 if self.flip_y else 1, :: -1 if self.flip_x else 1]


def amplified(frame: np.ndarray, gain: float) -> np.ndarray:
    """Multiply an integer frame by `gain`, clipping at white. Saturated pixels stay white."""
    white = np.iinfo(frame.dtype).max
    return np.where(frame == white, frame, np.minimum(frame * np.float32(gain) + 0.5, white).astype(frame.dtype))
