"""Shortlisting the reference segments that resemble a query, from a sample of the keys of each."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.distance import squared_distance
from dask_sbc.composition.index import (
    NOT_FOUND,
    KeyIndex,
    KeyModel,
    Neighbours,
    build_index,
    look_up,
    nothing_forbidden,
)
from dask_sbc.jit import kernel

SAMPLE_KEYS = 256
_NEIGHBOURS, _LEAVES = 48, 16
_TREE_KEYS = 2**21
_BASELINE_QUANTILE = 0.1
_SEGMENT_BITS = 16  # an entry's columns are uint16, so a segment's number takes two


def spread_over(length: int, count: int) -> np.ndarray:
    """`count` numbers below `length`, of which any first few are spread evenly. Golden-ratio steps avoid aliasing."""
    return (np.arange(count) * 0.6180339887 % 1 * length).astype(np.intp)


def sample_keys(cells: np.ndarray, informative: np.ndarray, keys: KeyModel) -> np.ndarray:
    """SAMPLE_KEYS keys of the `informative` cells (t, y, x)."""
    places = np.argwhere(informative)
    return keys.keys(cells, places[np.sort(spread_over(len(places), SAMPLE_KEYS))])


class SegmentIndex(NamedTuple):
    """A tree over sampled keys of all `segments` segments. `sample(i)` loads the whole sample of segment i."""

    tree: KeyIndex
    segments: int
    sample: Callable[[int], np.ndarray]

    @classmethod
    def of(cls, batches: Iterable[np.ndarray], segments: int, sample: Callable[[int], np.ndarray]) -> "SegmentIndex":
        """Build it from all samples, in batches (n, SAMPLE_KEYS, bytes). With many segments, they are thinned."""
        step = math.ceil(segments * SAMPLE_KEYS / _TREE_KEYS)
        keys = np.concatenate([batch[:, ::step].copy() for batch in batches])
        entries = np.zeros((segments * keys.shape[1], 4), np.uint16)
        entries[:, 1], entries[:, 2] = np.divmod(np.repeat(np.arange(segments), keys.shape[1]), 1 << _SEGMENT_BITS)
        return cls(build_index(keys.reshape(len(entries), -1), entries), segments, sample)

    def closest(self, sample: np.ndarray, count: int) -> np.ndarray:
        """The `count` segments that hold most neighbours of a query's sampled keys, by falling `closeness`."""
        found = Neighbours.none(len(sample), _NEIGHBOURS)
        look_up(self.tree, 0, sample, np.zeros((len(sample), 3), np.int32), nothing_forbidden(1), _LEAVES, found)
        voted = (found.entries[..., 1] << _SEGMENT_BITS) + found.entries[..., 2]
        weights = (found.distances != NOT_FOUND) / np.sqrt(np.arange(1, _NEIGHBOURS + 1))
        votes = np.bincount(voted.ravel(), weights.ravel(), self.segments)
        return self.in_order(sample, np.argsort(-votes, kind="stable")[:count])

    def in_order(self, sample: np.ndarray, segments: np.ndarray) -> np.ndarray:
        """The segments by falling `closeness`. Ties keep their order."""
        return segments[np.argsort(-self.closeness(sample, segments), kind="stable")]

    def closeness(self, sample: np.ndarray, segments: np.ndarray) -> np.ndarray:
        """A score for each segment: how much nearer it is to the query's keys than the other segments are.

        For each key, a segment gains the amount by which its log distance is below the segments' 10% quantile, or 0.
        The score is the mean gain.
        """
        nearest = np.empty((len(segments), len(sample)), np.int32)
        for row in np.argsort(segments):  # in the order in which they are stored
            _nearest_distances(sample, self.sample(int(segments[row])), nearest[row])
        logs = np.log1p(nearest, dtype=np.float64)
        return np.asarray(np.maximum(np.quantile(logs, _BASELINE_QUANTILE, axis=0) - logs, 0).mean(axis=1))


@kernel
def _nearest_distances(sample: np.ndarray, other: np.ndarray, nearest: np.ndarray) -> None:
    for i in range(len(sample)):
        least = np.int32(NOT_FOUND)
        for j in range(len(other)):
            least = min(least, squared_distance(sample, i, other, j))
        nearest[i] = least
