"""From the nearest keys of a query's moments to the few alignments that are worth fitting."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.index import KeyIndex, Neighbours, build_index, look_up
from dask_sbc.retrieval.copies.fingerprints import QueryKeys, SourceKeys
from dask_sbc.retrieval.copies.registration import SPEEDS
from dask_sbc.retrieval.copies.thumbnails import Box

_LEAVES = 1.5  # for each neighbour
_SUPPORT_SECONDS, _SLACK_SECONDS = 1.0, 0.25
_SPEEDS = np.geomspace(*SPEEDS, 9)
MAX_SOURCES = _WORD = 2**16
"""The most sources in one shard."""


class KeyShard(NamedTuple):
    """An index of the keys of sources. Entries are (source − `first`, crop, step // 2**16, step % 2**16)."""

    first: int
    tree: KeyIndex


class Candidate(NamedTuple):
    """At `time`, this `box` of the query's frame looks like a crop of a source's picture at `source_time`."""

    time: float
    box: Box
    mirrored: bool
    source: int
    source_time: float
    crop: int

    @property
    def shift(self) -> float:
        return self.source_time - self.time


def index_keys(keys: Iterable[tuple[int, SourceKeys]]) -> KeyIndex:
    """Index the keys of sources, whose numbers are below MAX_SOURCES."""
    sources, parts = zip(*keys, strict=True)
    entries = [
        np.column_stack([np.full(len(part.steps), source), part.crops, *divmod(part.steps, _WORD)]).astype(np.uint16)
        for source, part in zip(sources, parts, strict=True)
    ]
    return build_index(np.concatenate([part.keys for part in parts]), np.concatenate(entries))


def nearest(
    query: QueryKeys, shards: Iterable[KeyShard], count: int, sources: int, without: Collection[int]
) -> Neighbours:
    """The `count` nearest entries for each key, among those of so many `sources` but for those to do `without`."""
    found = Neighbours.none(len(query.keys), count)
    forbidden = np.zeros((sources, 3, 2), np.int32)
    forbidden[list(without), :, 1] = _WORD
    places = np.zeros((len(query.keys), 3), np.int32)
    for first, index in shards:
        look_up(index, first, query.keys, places, forbidden, int(_LEAVES * count), found)
    return found


def candidates(query: QueryKeys, found: Neighbours, clocks: np.ndarray) -> list[Candidate]:
    """The neighbours in order of their support. `clocks` (sources, 2) has each source's first time and its period.

    A neighbour is supported by those of other moments that lie in the same source, where one steady speed would
    put them. Of those with one source and nearly one time, only the nearest is kept.
    """
    distances = np.sqrt(found.distances, dtype=np.float32)
    sources, crops, high, low = np.moveaxis(found.entries, -1, 0)
    times = clocks[sources, 0] + (high * _WORD + low) * clocks[sources, 1]
    is_found = found.distances < np.iinfo(np.int32).max
    farthest = np.where(is_found, distances, 0).max(axis=1, keepdims=True) + 1
    weights = np.where(is_found, (1 - distances / farthest + 0.02) * np.exp(-distances / 100), 0)
    kept = []
    for row in range(len(distances)):
        _, firsts = np.unique(sources[row] * 2.0**24 + np.rint(times[row] / _SLACK_SECONDS), return_index=True)
        kept.append(np.sort(firsts[is_found[row, firsts]]))
    ranked = []
    for row, columns in enumerate(kept):
        is_near = np.abs(query.times - query.times[row]) <= _SUPPORT_SECONDS
        near = np.flatnonzero(is_near & (query.mirrored == query.mirrored[row]))
        whose, which = np.nonzero(sources[near].ravel() == sources[row, columns, None])
        moment, neighbour = np.divmod(which, sources.shape[1])
        other = near[moment], neighbour
        passed = (query.times[other[0]] - query.times[row])[:, None] * _SPEEDS
        errors = (times[other] - times[row, columns[whose]])[:, None] - passed
        best = np.zeros((len(columns), len(near), len(_SPEEDS)))
        np.maximum.at(best, (whose, moment), weights[other][:, None] * (1 - (errors / _SLACK_SECONDS) ** 2))
        support = best.sum(axis=1).max(axis=1) + 2 * weights[row, columns]
        ranked += [(-value, row, column) for value, column in zip(support.tolist(), columns.tolist(), strict=True)]
    moments = list(
        zip(query.times.tolist(), map(Box._make, query.boxes.tolist()), query.mirrored.tolist(), strict=True)
    )
    return [
        Candidate(*moments[row], int(sources[row, column]), float(times[row, column]), int(crops[row, column]))
        for _, row, column in sorted(ranked)
    ]
