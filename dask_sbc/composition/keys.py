"""Keys: a cell's neighbourhood, reduced to a few bytes for the index."""

from typing import NamedTuple

import numpy as np

from dask_sbc.jit import kernel

KEY_BYTES = 32
_UNIT = 128  # the projection holds whole multiples of 1 / _UNIT
_BATCH = 2048


class KeyModel(NamedTuple):
    """Offsets of the neighbourhood (taps, 3), and its principal axes and mean.

    The projection holds small whole numbers, so its float32 sums are exact in any order and on any BLAS.
    """

    taps: np.ndarray
    projection: np.ndarray
    centre: np.ndarray

    def keys(self, cells: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Keys (n, KEY_BYTES) of the cells at places (n, 3) in a volume (t, y, x, dimensions)."""
        keys = np.empty((len(places), KEY_BYTES), np.uint8)
        step = np.float32(1 / (_UNIT * np.sqrt(len(self.taps))))
        for start in range(0, len(places), _BATCH):
            projected = neighbourhoods(cells, places[start : start + _BATCH], self.taps) @ self.projection
            projected -= self.centre
            projected *= 2 * step
            projected += 128.5
            keys[start : start + _BATCH] = np.clip(projected, 0, 255, out=projected)
        return keys


def fit_key_model(sample: np.ndarray, taps: np.ndarray) -> KeyModel:
    """Fit to a sample of `neighbourhoods`."""
    mean = sample.mean(axis=0, dtype=np.float64)
    centred = sample - mean
    _, axes = np.linalg.eigh(centred.T @ centred)
    projection = np.rint(axes[:, ::-1][:, :KEY_BYTES] * _UNIT)
    return KeyModel(taps, np.ascontiguousarray(projection, np.float32), np.rint(mean @ projection).astype(np.float32))


def neighbourhoods(cells: np.ndarray, places: np.ndarray, taps: np.ndarray) -> np.ndarray:
    """The descriptors around each place side by side, as float32. The volume's edge repeats."""
    rows = np.empty((len(places), len(taps)), np.int64)
    _neighbour_rows(cells.shape[:3], np.ascontiguousarray(places, np.int32), taps, rows)
    return cells.reshape(-1, cells.shape[-1]).take(rows, axis=0).reshape(len(places), -1).astype(np.float32)


@kernel
def _neighbour_rows(shape: tuple[int, int, int], places: np.ndarray, taps: np.ndarray, rows: np.ndarray) -> None:
    for i in range(len(places)):
        for tap in range(len(taps)):
            row = 0
            for axis in range(3):
                row = row * shape[axis] + min(max(places[i, axis] + taps[tap, axis], 0), shape[axis] - 1)
            rows[i, tap] = row
