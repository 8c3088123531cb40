"""What a page shows of an item's counts, in a size that does not grow with the footage."""

from typing import NamedTuple

import numpy as np

from dask_sbc.counting.census import footprints
from dask_sbc.counting.tracking import POSITION

CELL = 4
_POINTS, _BUSIEST_SECONDS = 600, 20.0


class Digest(NamedTuple):
    """An item's counts in brief.

    Attributes
    ----------
    curve : (n, 4) ndarray
        For each run of frames: its start in seconds, its usable frames, the sum of their counts, and the highest.
    visited : (y, x) ndarray
        The seconds for which figures stood in each square of CELL working pixels.
    frames, positions : ndarray
        The FRAMEs and POSITIONs of the busiest few seconds.
    """

    curve: np.ndarray
    visited: np.ndarray
    frames: np.ndarray
    positions: np.ndarray

    @classmethod
    def empty(cls, frames: int, size: tuple[int, int]) -> "Digest":
        curve = np.tile([np.inf, 0, 0, 0], (min(frames, _POINTS), 1))
        return cls(curve, np.zeros(-(-np.array(size) // CELL)), np.zeros(0), np.zeros(0, POSITION))

    def including(self, frames: np.ndarray, counts: np.ndarray, positions: np.ndarray, total: int) -> "Digest":
        """Add some of the item's `total` frames. The curve and the map are changed in place."""
        points, counts = frames["frame"] * len(self.curve) // total, counts * frames["is_usable"]
        np.minimum.at(self.curve[:, 0], points, frames["start"])
        np.add.at(self.curve[:, 1:3], points, np.c_[frames["is_usable"], counts])
        np.maximum.at(self.curve[:, 3], points, counts)
        lengths, rows = frames["end"] - frames["start"], positions["frame"] - frames["frame"][0]
        y, x = footprints(positions, tuple(CELL * side for side in self.visited.shape))
        np.add.at(self.visited, (y // CELL, x // CELL), lengths[rows])

        shown = min(len(frames), max(1, round(_BUSIEST_SECONDS / np.median(lengths))))
        sums = np.cumsum(np.r_[0, counts])
        first = int((sums[shown:] - sums[:-shown]).argmax())
        busiest = positions[(rows >= first) & (rows < first + shown)]
        if len(self.frames) and len(busiest) <= len(self.positions):
            return self
        return self._replace(frames=frames[first : first + shown], positions=busiest)
