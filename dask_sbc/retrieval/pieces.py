"""Composing the informative cells of one item from large pieces of another, and finding where those pieces lie.

Overlapping descriptors count each observation many times. Charging a shift as many times restores the advantage of
large regions, without which similar actions, such as skipping and running, are confused. Any even sample of the cells
seeds all regions that are so large. So an item's seeds and their keys are chosen once, and serve every comparison.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.features.descriptor import Round
from dask_sbc.composition.gather import shift_bits
from dask_sbc.composition.growth import NOBODY, Claims, grow_regions, nearby_shifts, pair
from dask_sbc.composition.index import NOT_FOUND, build_index, nothing_forbidden
from dask_sbc.composition.model import Model
from dask_sbc.composition.reference_index import block_areas, window_edges
from dask_sbc.composition.search import IGNORED, nearest_entries
from dask_sbc.composition.shard import SEGMENT, Segment, Shard
from dask_sbc.retrieval.shortlist import spread_over
from dask_sbc.retrieval.similarity import Saving

_CELLS_PER_SEED, _FEWEST_SEEDS = 8, 64
_MANY_SEEDS, _CELLS_PER_FURTHER_SEED = 768, 64
_MOST_KEYS = 200_000
_STRAY = 0.02
"""The share of the saved bits that a match's box may leave out on each side."""


class Effort(NamedTuple):
    """The share of the seeds to look up, the leaves and candidates of each, and the rounds of trying nearby shifts."""

    seeds: float
    leaves: int
    candidates: int
    rounds: int


GLANCE, THOROUGH = Effort(0.25, 2, 1, 0), Effort(1, 4, 4, 2)


class _Part(NamedTuple):
    """The box around a block's informative cells, which begins at time step `start` and lies in a `window` (t, y, x).

    Any first few of its `seeds` (n, 3) are spread evenly.
    """

    start: int
    window: tuple[int, int, int]
    cells: np.ndarray
    null_bits: np.ndarray
    seeds: np.ndarray
    keys: np.ndarray


class Subject(NamedTuple):
    """Segments of one item, ready to be composed (`parts`) and to lend pieces (`shard`, indexed where informative).

    `shift_weight` is how many times a piece of it is charged for its shift.
    """

    parts: list[_Part]
    shard: Shard
    shift_weight: int

    @classmethod
    def of(
        cls,
        segments: Sequence[Segment],
        informative: Sequence[np.ndarray],
        model: Model,
        block: Sequence[int],
        overlap: int,
    ) -> "Subject":
        """`informative` marks the cells (t, y, x) that count in each segment."""
        table, offset = np.zeros(len(segments), SEGMENT), 0
        step = max(1, math.ceil(sum(map(np.count_nonzero, informative)) / _MOST_KEYS))
        parts: list[_Part] = []
        components, entries = [], []
        keys = [np.zeros((0, model.keys.projection.shape[1]), np.uint8)]
        for number, (segment, counted) in enumerate(zip(segments, informative, strict=True)):
            table[number] = (segment.item, segment.mirrored, segment.start, *counted.shape, offset, 0)
            offset += counted.size
            null_bits, kinds = model.null.evaluate(segment.cells)
            parts += _parts(segment, np.where(counted, null_bits, IGNORED), model, block)
            places = np.argwhere(counted)[::step]
            components.append(kinds.ravel())
            keys.append(model.keys.keys(segment.cells, places))
            entries.append(np.insert(places, 0, number, axis=1))
        rows = np.concatenate([segment.cells.reshape(-1, model.dimensions) for segment in segments])
        tree = build_index(np.concatenate(keys), np.concatenate(entries))
        return cls(parts, Shard(table, rows, np.concatenate(components), tree), overlap)

    @property
    def cells(self) -> int:
        """How many cells are informative."""
        return sum(int(np.count_nonzero(part.null_bits > IGNORED)) for part in self.parts)

    @property
    def nbytes(self) -> int:
        return self.shard.nbytes + sum(array.nbytes for part in self.parts for array in part[2:])


def _parts(segment: Segment, null_bits: np.ndarray, model: Model, block: Sequence[int]) -> Iterator[_Part]:
    for first, last in pairwise(window_edges(len(null_bits), block[0])):
        window = last - first, null_bits.shape[1], null_bits.shape[2]
        for _, rows, columns in block_areas(window, block):
            places = np.argwhere(null_bits[first:last, rows, columns] > IGNORED)
            if not len(places):
                continue
            places += first, rows.start, columns.start
            corner = places.min(axis=0)
            box = tuple(map(slice, corner, places.max(axis=0) + 1))
            most = max(_MANY_SEEDS, len(places) // _CELLS_PER_FURTHER_SEED)
            count = min(max(len(places) // _CELLS_PER_SEED, _FEWEST_SEEDS), most, len(places))
            seeds = places[spread_over(len(places), count)]
            yield _Part(
                segment.start + int(corner[0]),
                window,
                segment.cells[box].copy(),
                null_bits[box].copy(),
                np.ascontiguousarray(seeds - corner, np.int32),
                model.keys.keys(segment.cells, seeds),
            )


class Loan(NamedTuple):
    """For each cell that a piece explains: the cell (n, 3) of the lending item that does so, and the bits saved."""

    places: np.ndarray
    bits: np.ndarray


def borrow(subject: Subject, lender: Subject, model: Model) -> Loan:
    """Compose all of a subject from another."""
    places, bits = [np.zeros((0, 3), np.int64)], [np.zeros(0)]
    for part in subject.parts:
        shifts, claims = _compose(part, lender, model, THOROUGH)
        cells = np.flatnonzero(claims.owner != NOBODY)
        owners = shifts[claims.owner[cells]]
        places.append(np.column_stack(np.unravel_index(cells, part.null_bits.shape)) + owners[:, 1:])
        places[-1][:, 0] += lender.shard.segments["start"][owners[:, 0]]
        bits.append(claims.share[cells])
    return Loan(np.concatenate(places), np.concatenate(bits))


def saving(
    subject: Subject, lender: Subject, model: Model, effort: Effort, steps: tuple[int, int] = (0, 2**31)
) -> Saving:
    """What composing a subject from another saves, between two of the subject's time steps."""
    bits, cells = 0.0, 0
    for part in subject.parts:
        within = slice(*(max(0, step - part.start) for step in steps))
        if count := np.count_nonzero(part.null_bits[within] > IGNORED):
            shares = _compose(part, lender, model, effort)[1].share.reshape(part.null_bits.shape)
            bits, cells = bits + float(shares[within].sum(dtype=np.float64)), cells + int(count)
    return Saving(bits, cells)


def _compose(part: _Part, lender: Subject, model: Model, effort: Effort) -> tuple[np.ndarray, Claims]:
    """The shifts that were tried, and what they offer each cell."""
    shard, claims = lender.shard, Claims.none(part.null_bits.size)
    pairing, forbidden = (
        pair(part.cells, part.null_bits, model.match_bits, [shard]),
        nothing_forbidden(len(shard.segments)),
    )
    shapes = np.column_stack([shard.segments[side] for side in ("depth", "height", "width")])
    price = lender.shift_weight * shift_bits(part.window, shapes)
    seeds = part.seeds[: max(_FEWEST_SEEDS, int(effort.seeds * len(part.seeds)))]
    search = Round((1, 1, 1), 1.0, effort.leaves, effort.candidates)
    found = nearest_entries([shard], part.keys[: len(seeds)], seeds, forbidden, search)
    rank, seed = np.nonzero(found.distances.T != NOT_FOUND)  # every seed's best before any runner-up
    shifts = found.entries[seed, rank]
    shifts[:, 1:] -= seeds[seed]
    grow_regions(pairing, seeds[seed], shifts, 0, price, claims)
    for _ in range(effort.rounds):
        better = np.empty((len(seeds), 4), np.int32)
        nearby_shifts(pairing, seeds, shifts, forbidden, claims, better)
        improved = better[:, 0] != NOBODY
        first, shifts = len(shifts), np.concatenate([shifts, better[improved]])
        grow_regions(pairing, seeds[improved], shifts, first, price, claims)
    return shifts, claims


def locate(loan: Loan, shape: Sequence[int]) -> np.ndarray:
    """The box (axis, (start, stop)) of the lender, no larger than `shape`, that lent most.

    Pieces may come from all over an item that repeats itself. Along each axis in turn, the best stretch is kept.

    >>> places = np.array([(3, 0, 0), (50, 2, 4), (52, 3, 5)])
    >>> locate(Loan(places, np.array([5.0, 4.0, 4.0])), (10, 8, 8)).tolist()
    [[50, 53], [2, 4], [4, 6]]
    """
    places, bits = loan
    box = np.empty((3, 2), np.int64)
    for axis, length in enumerate(shape):
        along = places[:, axis] - (offset := places[:, axis].min())
        before = np.append(0, np.cumsum(np.bincount(along, bits, length)))
        start = int((before[length:] - before[:-length]).argmax())
        low, high = before[start], before[start + length]
        ends = np.searchsorted(before, [low + _STRAY * (high - low), high - _STRAY * (high - low)])
        box[axis] = offset + ends - (1, 0)
        kept = (start <= along) & (along < start + length)
        places, bits = places[kept], bits[kept]
    return box
