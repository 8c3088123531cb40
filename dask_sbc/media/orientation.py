"""The eight ways in which a stored picture may have to be turned or mirrored to be shown."""

from typing import NamedTuple

import numpy as np


class Orientation(NamedTuple):
    """Swap the axes, then reverse either of the new ones."""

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
