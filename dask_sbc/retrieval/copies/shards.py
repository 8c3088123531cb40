"""The index of an archive's keys. They are sharded by k-means, so a look-up visits only the few nearest shards."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.index import KeyIndex, Neighbours, build_index, look_up, nothing_forbidden
from dask_sbc.retrieval.copies.keys import KEY_BYTES, SourceKeys

ROW = np.dtype([("key", np.uint8, KEY_BYTES), ("entry", np.int32, 4)])
"""An entry is (source, crop, time step, 0)."""
_VISITED, _NEIGHBOURS, _LEAVES = 8, 64, 96
_ASSIGNED_AT_ONCE, _ITERATIONS = 4096, 10


def shard_centres(sample: np.ndarray, shards: int) -> np.ndarray:
    """The k-means centres of a sample of keys. They are whole numbers, so distances are exact on any BLAS."""
    centres = sample[np.linspace(0, len(sample) - 1, shards).astype(np.intp)].astype(np.float32)
    for _ in range(_ITERATIONS):
        nearest = _nearest(sample, centres)
        for shard in np.unique(nearest):
            centres[shard] = np.rint(sample[nearest == shard].mean(axis=0))
    return np.asarray(centres)


def _nearest(keys: np.ndarray, centres: np.ndarray) -> np.ndarray:
    batches = np.split(keys, range(_ASSIGNED_AT_ONCE, len(keys), _ASSIGNED_AT_ONCE))
    return np.concatenate([_distances(batch, centres).argmin(axis=1) for batch in batches])


def _distances(keys: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Squared distances (keys, centres), less each key's own square."""
    return np.asarray(np.square(centres).sum(axis=1) - 2 * keys.astype(np.float32) @ centres.T)


def rows_by_shard(sources: Iterable[tuple[int, SourceKeys]], centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ROW table of numbered sources' keys, sorted by their nearest centre, and where each shard's rows begin."""
    tables = []
    for source, (keys, steps, crops) in sources:
        tables.append(table := np.zeros(len(keys), ROW))
        table["key"], table["entry"][:, :3] = keys, np.column_stack([np.full(len(keys), source), crops, steps])
    rows = np.concatenate(tables)
    shards = _nearest(rows["key"], centres)
    order = np.argsort(shards, kind="stable")
    return rows[order], np.searchsorted(shards[order], np.arange(len(centres) + 1))


def index_rows(rows: np.ndarray) -> KeyIndex:
    return build_index(np.ascontiguousarray(rows["key"]), rows["entry"], np.int32)


class ShardedKeys(NamedTuple):
    """The index of an archive with `sources` items. `load(i)` gives the shard of the keys nearest to `centres[i]`."""

    sources: int
    centres: np.ndarray
    load: Callable[[int], KeyIndex]

    def neighbours(self, keys: np.ndarray, skipped: Collection[int]) -> Neighbours:
        """The nearest entries to each key, among the sources that are not `skipped`."""
        found, forbidden = Neighbours.none(len(keys), _NEIGHBOURS), nothing_forbidden(self.sources)
        forbidden[list(skipped), :, 1] = np.iinfo(np.int32).max
        nearest = np.argsort(_distances(keys, self.centres), axis=1, kind="stable")[:, :_VISITED]
        for shard in np.unique(nearest).tolist():
            rows = np.flatnonzero((nearest == shard).any(axis=1))
            own = Neighbours(found.distances[rows], found.entries[rows])
            look_up(self.load(shard), 0, keys[rows], np.zeros((len(rows), 3), np.int32), forbidden, _LEAVES, own)
            found.distances[rows], found.entries[rows] = own
        return found
