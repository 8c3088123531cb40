"""Exemplars with their support: for each place, patches that stand for all that was seen there, and when.

A patch becomes an exemplar only if it is far from all that its place has (Ramachandra and Jones, 2020). So the set
grows with novelty and not with time. A set is a dict of arrays with a row for each exemplar, sorted by place:

patches
    (n, dimensions) of uint8.
place
    The number of its place.
folds
    A bit mask of the folds in which its like was seen.
origin
    The `folds.moment` at which it was first seen, or at which it gained its support.
"""

from typing import NamedTuple

import numpy as np

from dask_sbc.composition.index import squared_distance
from dask_sbc.detection.base import Arrays, concatenate
from dask_sbc.detection.folds import MAX_FOLDS, Folds
from dask_sbc.jit import inner, kernel

_CROWDED = 128
"""With every so many exemplars of a place, the radius there grows by its first value, so a busy place stays small."""
_SHIFT_COST = 1.3
"""An exemplar of a neighbouring place counts as so many times as far."""
_FAR = 2**30
_BITS = np.uint64(1) << np.arange(MAX_FOLDS, dtype=np.uint64)


def bit_mask(folds: np.ndarray | list[int]) -> np.uint64:
    """The mask of some folds, given by their numbers or as booleans."""
    return np.uint64(np.bitwise_or.reduce(_BITS[np.flatnonzero(folds) if np.asarray(folds).dtype == bool else folds]))


def merge_exemplars(first: Arrays, second: Arrays, radius: float) -> Arrays:
    """Join two sets. An exemplar of the second that lies within `radius` of some of the first only supports those.

    >>> def one(value, fold):
    ...     row = {"place": np.int32([0]), "folds": np.uint64([1 << fold]), "origin": np.int64([fold])}
    ...     return row | {"patches": np.full((1, 32), value, np.uint8)}
    >>> merge_exemplars(merge_exemplars(one(10, 0), one(11, 2), 8.0), one(90, 3), 8.0)["folds"].tolist()
    [5, 8]
    """
    if not (first and second):
        return first or second
    first = first | {name: first[name].copy() for name in ("folds", "origin")}
    is_new = np.ones(len(second["place"]), np.bool_)
    starts = _starts(first["place"], second["place"].max(initial=0) + 1)
    ours, theirs = ((rows["patches"], rows["folds"], rows["origin"]) for rows in (first, second))
    _absorb(ours, starts, theirs, second["place"], radius, is_new)
    if not is_new.any():
        return first
    rows = np.flatnonzero(np.append(np.ones(len(first["place"]), np.bool_), is_new))
    joined = concatenate([first, second])
    rows = rows[joined["place"][rows].argsort(kind="stable")]
    return {name: values.take(rows, axis=0) for name, values in joined.items()}


def renumber_folds(rows: Arrays, numbers: np.ndarray) -> Arrays:
    """Give fold f the number `numbers[f]`, or drop it for -1. An exemplar that is left with no fold goes."""
    folds = np.zeros_like(rows["folds"])
    for old in np.flatnonzero(numbers >= 0):
        folds |= (rows["folds"] & _BITS[old] > 0) * _BITS[numbers[old]]
    return {name: values[folds > 0] for name, values in (rows | {"folds": folds}).items()}


class ExemplarIndex(NamedTuple):
    """A searchable set. `spans` (n, 2) has each exemplar's last fold: of its first occasion, and of all."""

    patches: np.ndarray
    starts: np.ndarray
    spans: np.ndarray

    @classmethod
    def of(cls, rows: Arrays, folds: Folds) -> "ExemplarIndex":
        """An exemplar that one of the trusted folds has seen needs no other support."""
        spans = np.empty((len(rows["folds"]), 2), np.int8)
        _fold_spans(rows["folds"], bit_mask(folds.trusted), folds.occasion_ends, spans)
        return cls(rows["patches"], _starts(rows["place"], rows["place"][-1] + 1), spans)

    @property
    def is_supported(self) -> np.ndarray:
        """Whether each exemplar was seen on separate occasions."""
        return np.asarray(self.spans[:, 1] > self.spans[:, 0])

    @property
    def is_trusted(self) -> np.ndarray:
        """Whether each exemplar was seen in a trusted fold."""
        return np.asarray(self.spans[:, 1] == MAX_FOLDS)

    def distances(self, patches: np.ndarray, radius: float) -> np.ndarray:
        """For patches (y, x, dimensions) of all places, how far each must reach to meet two separate occasions.

        That is the distance to the nearest exemplar if this is supported. The farther half may also use the exemplars
        of the eight places around. Below `radius`, the search stops at the first that it finds.
        """
        distances = np.empty(patches.shape[:2], np.float32)
        _search(patches.reshape(distances.size, -1), *self, int(radius**2), distances)
        return distances


def _starts(place: np.ndarray, places: int) -> np.ndarray:
    return np.searchsorted(place, np.arange(places + 1))


@kernel
def _fold_spans(folds: np.ndarray, trusted: np.uint64, ends: np.ndarray, spans: np.ndarray) -> None:
    for row, mask in enumerate(folds):
        end, last = MAX_FOLDS, -1  # which marks an exemplar whose folds are all held out
        for fold in range(len(ends)):
            if mask >> np.uint64(fold) & np.uint64(1):
                end, last = min(end, ends[fold]), fold
        spans[row] = (0, MAX_FOLDS) if mask & trusted else (end, last)


@kernel
def _absorb(
    ours: tuple[np.ndarray, ...],
    starts: np.ndarray,
    theirs: tuple[np.ndarray, ...],
    places: np.ndarray,
    radius: float,
    is_new: np.ndarray,
) -> None:
    patches, folds, origins = ours
    for row, place in enumerate(places):
        limit = (radius * (1 + (starts[place + 1] - starts[place]) / _CROWDED)) ** 2
        for known in range(starts[place], starts[place + 1]):
            if squared_distance(patches, known, theirs[0], row) <= limit:
                lowest = folds[known] & (~folds[known] + np.uint64(1))
                if folds[known] >> np.uint64(2) < lowest and theirs[1][row] & ~folds[known]:  # it was not supported
                    origins[known] = theirs[2][row]
                folds[known] |= theirs[1][row]
                is_new[row] = False


@kernel
def _search(
    queries: np.ndarray, patches: np.ndarray, starts: np.ndarray, spans: np.ndarray, near: int, distances: np.ndarray
) -> None:
    height, width = distances.shape
    own = np.empty(len(queries))
    for place in range(len(queries)):
        own[place] = _reach(queries, place, patches, starts[place], starts[place + 1], spans, near) % _FAR
    usual = max(near, np.median(own))
    for place, square in enumerate(own):
        y, x = place // width, place % width
        for row in range(max(0, y - 1), min(height, y + 2) if square > usual else 0):
            for other in range(row * width + max(0, x - 1), row * width + min(width, x + 2)):
                if other != place:
                    found = _reach(queries, place, patches, starts[other], starts[other + 1], spans, 0)
                    square = min(square, np.float64(_SHIFT_COST**2 * found))
        distances[y, x] = np.sqrt(square)


@inner
def _reach(
    queries: np.ndarray, query: int, patches: np.ndarray, start: int, stop: int, spans: np.ndarray, near: int
) -> int:
    """The squared distance within which some exemplars span two occasions, or if they never do, to the nearest."""
    best, end, last = _FAR, MAX_FOLDS, -1
    for row in range(start, stop):
        square = squared_distance(queries, query, patches, row)
        if square < best and spans[row, 1] >= 0:
            best, end, last = square, spans[row, 0], spans[row, 1]
            if best <= near and last > end:
                break
    second = _FAR
    for row in range(start, stop if last <= end else 0):
        if spans[row, 1] >= 0 and max(last, spans[row, 1]) > min(end, spans[row, 0]):
            second = min(second, squared_distance(queries, query, patches, row))
    return second if second < _FAR else best
