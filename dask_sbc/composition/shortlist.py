"""Which segments of a reference are worth composing a query from, judged by a sample of keys from each."""

from typing import NamedTuple

import numpy as np

from dask_sbc.composition.distance import squared_distance
from dask_sbc.composition.index import NOT_FOUND, KeyIndex, Neighbours, build_index, look_up, nothing_forbidden
from dask_sbc.composition.keys import KeyModel
from dask_sbc.jit import kernel

SAMPLE_KEYS = 256
_NEIGHBOURS, _LEAVES = 48, 16
_RIVALS = 0.1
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

    def closest(self, sample: np.ndarray, count: int) -> np.ndarray:
        """At most `count` segments that the tree votes for, the closest to a query's sample first."""
        found = Neighbours.none(len(sample), _NEIGHBOURS)
        look_up(self.tree, 0, sample, np.zeros((len(sample), 3), np.int32), nothing_forbidden(1), _LEAVES, found)
        voted = (found.entries[..., 1] << _SEGMENT_BITS) + found.entries[..., 2]
        weights = (found.distances != NOT_FOUND) / np.sqrt(np.arange(1, _NEIGHBOURS + 1))
        votes = np.bincount(voted.ravel(), weights.ravel(), len(self.samples))
        return self.in_order(sample, np.argsort(-votes, kind="stable")[:count])

    def in_order(self, sample: np.ndarray, segments: np.ndarray) -> np.ndarray:
        """The segments by falling `closeness`. Ties keep their order."""
        return segments[np.argsort(-self.closeness(sample, segments), kind="stable")]

    def closeness(self, sample: np.ndarray, segments: np.ndarray) -> np.ndarray:
        """By how much each segment beats its better rivals, in mean log distance from the query's keys.

        As with evidence, a key that a segment matches badly counts as 0 and no less.
        """
        nearest = np.empty((len(segments), len(sample)), np.int32)
        _nearest_distances(sample, self.samples, np.ascontiguousarray(segments), nearest)
        logs = np.log1p(nearest, dtype=np.float64)
        return np.asarray(np.maximum(np.quantile(logs, _RIVALS, axis=0) - logs, 0).mean(axis=1))


@kernel
def _nearest_distances(sample: np.ndarray, samples: np.ndarray, segments: np.ndarray, nearest: np.ndarray) -> None:
    for number in range(len(segments)):
        other = samples[segments[number]]
        for i in range(len(sample)):
            least = np.int32(NOT_FOUND)
            for j in range(len(other)):
                least = min(least, squared_distance(sample, i, other, j))
            nearest[number, i] = least
