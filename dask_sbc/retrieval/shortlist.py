"""Shortlisting the reference segments that resemble a query: by sampled keys, or for a still by frame signatures."""

import math
from collections.abc import Callable

import numpy as np

from dask_sbc.composition.features.video import BRIGHTNESS_PLANE
from dask_sbc.composition.index import (
    NOT_FOUND,
    KeyModel,
    Neighbours,
    build_index,
    look_up,
    nothing_forbidden,
    squared_distance,
)
from dask_sbc.composition.model import Encoder
from dask_sbc.imaging.resampling import area_weights
from dask_sbc.jit import kernel

SAMPLE_KEYS = 256
_NEIGHBOURS, _LEAVES = 48, 16
_TREE_KEYS = 2**21
_BASELINE_QUANTILE = 0.1
_SIGNATURE_SIDE = 16


def even_sample(length: int, count: int) -> np.ndarray:
    """`count` indexes below `length`, any prefix of which is spread evenly. Golden-ratio steps avoid aliasing."""
    return (np.arange(count) * 0.6180339887 % 1 * length).astype(np.intp)


def sample_keys(cells: np.ndarray, informative: np.ndarray, keys: KeyModel) -> np.ndarray:
    """The keys of an even sample of SAMPLE_KEYS cells, among those that `informative` (t, y, x) marks."""
    positions = np.argwhere(informative)
    return keys.keys(cells, positions[np.sort(even_sample(len(positions), SAMPLE_KEYS))])


class SegmentIndex:
    """A search tree over the sampled keys of a reference's segments. `sample(i)` loads the keys of segment i.

    The samples are thinned to bound the tree's size.
    """

    def __init__(self, segments: int, sample: Callable[[int], np.ndarray]) -> None:
        step = math.ceil(segments * SAMPLE_KEYS / _TREE_KEYS)
        keys = np.concatenate([sample(number)[::step].copy() for number in range(segments)])
        entries = np.zeros((len(keys), 4), np.int32)
        entries[:, 1] = np.arange(segments).repeat(len(keys) // segments)
        self.tree, self._segments, self._sample = build_index(keys, entries, np.int32), segments, sample

    def closest(self, sample: np.ndarray, count: int) -> np.ndarray:
        """The `count` segments with most votes from the neighbours of a query's keys, by descending `closeness`."""
        found = Neighbours.none(len(sample), _NEIGHBOURS)
        look_up(self.tree, 0, sample, np.zeros((len(sample), 3), np.int32), nothing_forbidden(1), _LEAVES, found)
        weights = (found.distances != NOT_FOUND) / np.sqrt(np.arange(1, _NEIGHBOURS + 1))
        votes = np.bincount(found.entries[..., 1].ravel(), weights.ravel(), self._segments)
        return self.by_closeness(sample, np.argsort(-votes, kind="stable")[:count])

    def by_closeness(self, sample: np.ndarray, segments: np.ndarray) -> np.ndarray:
        """Sort segments by descending `closeness`. The sort is stable."""
        return segments[np.argsort(-self.closeness(sample, segments), kind="stable")]

    def closeness(self, sample: np.ndarray, segments: np.ndarray) -> np.ndarray:
        """A score for each segment: how much nearer it is to the query's keys than the other segments are.

        For each key, a segment gains the amount by which its log distance is below the segments' 10% quantile, or 0.
        The score is the mean gain.
        """
        nearest = np.empty((len(segments), len(sample)), np.int32)
        for row in np.argsort(segments):  # in the order in which they are stored
            _nearest_distances(sample, self._sample(int(segments[row])), nearest[row])
        logs = np.log1p(nearest, dtype=np.float64)
        return np.asarray(np.maximum(np.quantile(logs, _BASELINE_QUANTILE, axis=0) - logs, 0).mean(axis=1))


@kernel
def _nearest_distances(sample: np.ndarray, other: np.ndarray, nearest: np.ndarray) -> None:
    for i in range(len(sample)):
        smallest = np.int32(NOT_FOUND)
        for j in range(len(other)):
            smallest = min(smallest, squared_distance(sample, i, other, j))
        nearest[i] = smallest


def frame_signatures(cells: np.ndarray, encoder: Encoder) -> np.ndarray:
    """The brightness of each time step of cells (t, y, x, dimensions) on a 16 × 16 grid, as float16 (t, 256)."""
    rows, columns = (area_weights(side, _SIGNATURE_SIDE) for side in cells.shape[1:3])
    pooled = rows @ encoder.decode(cells, BRIGHTNESS_PLANE) @ columns.T
    return np.asarray(pooled.reshape(len(cells), -1), np.float16)
