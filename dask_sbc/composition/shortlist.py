"""Which segments of a reference are worth composing a query from, judged by a sample of keys from each."""

from typing import NamedTuple

import numpy as np

from dask_sbc.composition.distance import squared_distance
from dask_sbc.composition.index import NOT_FOUND, KeyIndex, Neighbours, build_index, look_up, nothing_forbidden
from dask_sbc.composition.keys import KeyModel
from dask_sbc.jit import kernel

SAMPLE_KEYS = 256
_NEIGHBOURS, _LEAVES = 48, 16
_SEGMENT_BITS = 16  # an entry's columns are uint16, so a segment's number takes two


def sample_keys(cells: np.ndarray, telling: np.ndarray, keys: KeyModel) -> np.ndarray:
    """SAMPLE_KEYS keys of the `telling` cells (t, y, x), spread without a period that a picture could share."""
    places = np.argwhere(telling)
    chosen = (np.arange(SAMPLE_KEYS) * 0.6180339887 % 1 * len(places)).astype(np.intp)
    return keys.keys(cells, places[np.sort(chosen)])


class SegmentIndex(NamedTuple):
    """Every segment's sample (segments, SAMPLE_KEYS, bytes), and one tree over them all."""

    samples: np.ndarray
    tree: KeyIndex

    @classmethod
    def of(cls, samples: np.ndarray) -> "SegmentIndex":
        entries = np.zeros((len(samples) * SAMPLE_KEYS, 4), np.uint16)
        entries[:, 1], entries[:, 2] = np.divmod(np.repeat(np.arange(len(samples)), SAMPLE_KEYS), 1 << _SEGMENT_BITS)
        return cls(samples, build_index(samples.reshape(-1, samples.shape[-1]), entries))

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.samples, *self.tree))

    def closest(self, sample: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """At most `count` segments that the tree votes for, and their two-way distances to a query's sample."""
        segments = np.arange(len(self.samples))
        if len(segments) > count:
            found = Neighbours.none(len(sample), _NEIGHBOURS)
            look_up(self.tree, 0, sample, np.zeros((len(sample), 3), np.int32), nothing_forbidden(1), _LEAVES, found)
            voted = (found.entries[..., 1] << _SEGMENT_BITS) + found.entries[..., 2]
            weights = (found.distances != NOT_FOUND) / np.sqrt(np.arange(1, _NEIGHBOURS + 1))
            votes = np.bincount(voted.ravel(), weights.ravel(), len(segments))
            segments = np.argsort(-votes, kind="stable")[:count]
        return segments, self.distances(sample, segments)

    def distances(self, sample: np.ndarray, segments: np.ndarray) -> np.ndarray:
        distances = np.empty(len(segments))
        _two_way_distances(sample, self.samples, np.ascontiguousarray(segments), distances)
        return distances


@kernel
def _two_way_distances(sample: np.ndarray, samples: np.ndarray, segments: np.ndarray, distances: np.ndarray) -> None:
    """The mean log distance from each key to the nearest of the other side, averaged over both sides."""
    back = np.empty(samples.shape[1], np.int32)
    for number in range(len(segments)):
        other, total = samples[segments[number]], 0.0
        back[:] = NOT_FOUND
        for i in range(len(sample)):
            nearest = np.int32(NOT_FOUND)
            for j in range(len(other)):
                distance = squared_distance(sample, i, other, j)
                nearest, back[j] = min(nearest, distance), min(back[j], distance)
            total += np.log1p(nearest) / len(sample)
        for j in range(len(other)):
            total += np.log1p(back[j]) / len(other)
        distances[number] = total / 2
