"""The lazy region search in one block: seed what is still unexplained, look it up, and grow."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.carrying import PERIOD, carry_shifts, carry_values
from dask_sbc.composition.features.descriptor import Round
from dask_sbc.composition.gather import BlockFindings, distinct_rows
from dask_sbc.composition.growth import NOBODY, Claims, Pairing, grow_regions, nearby_shifts, pair
from dask_sbc.composition.index import NOT_FOUND, Neighbours, look_up, nothing_forbidden
from dask_sbc.composition.model import Model
from dask_sbc.composition.refine import Prices, refine
from dask_sbc.composition.shard import Shard
from dask_sbc.jit import kernel

ANY = 1 << 24
"""A distance in cells that no shift reaches."""
IGNORED = np.float32(-1e6)
"""The null cost of an ignored cell, which no match can beat."""


class Block(NamedTuple):
    """The part `area` (t, y, x) of a window's `cells`. The window begins at time step `start` of its item.

    No region takes in a cell that is `ignored`, which is (y, x) or (t, y, x) over the window.
    `null` is what the null model makes of the block's cells, if that is known already and none is ignored.
    Cells that are `still`, which is (y, x) over the window, are searched only in its first PERIOD.
    """

    cells: np.ndarray
    start: int
    area: tuple[slice, slice, slice]
    ignored: np.ndarray | None = None
    null: tuple[np.ndarray, np.ndarray] | None = None
    still: np.ndarray | None = None

    @property
    def left_out(self) -> np.ndarray:
        """The block's ignored cells."""
        return np.broadcast_to(False if self.ignored is None else self.ignored, self.cells.shape[:3])[self.area]

    @property
    def corner(self) -> tuple[int, int, int]:
        return self.area[0].start, self.area[1].start, self.area[2].start


class Exclusion(NamedTuple):
    """Shifts into the reference item `item` must move at least `reach` (t, y, x) cells along some axis."""

    item: int
    reach: tuple[int, int, int]


class Terms(NamedTuple):
    """What a search is run with, besides its query and reference."""

    rounds: Sequence[Round]
    shift_bits: float
    exclusion: Exclusion | None = None


class Grown(NamedTuple):
    """The regions grown in a block whose corner is `corner` in its window and `origin` in its item.

    The cells (y, x) that are `still` have been claimed only in the first PERIOD.
    """

    corner: tuple[int, int, int]
    origin: np.ndarray
    pairing: Pairing
    shifts: np.ndarray
    claims: Claims
    still: np.ndarray | None = None

    @property
    def remaining(self) -> np.ndarray:
        """The bits that the best region leaves unexplained of each cell (t, y, x)."""
        return self._carried((self.pairing.null_bits - self.claims.share).reshape(self.pairing.shape))

    def _carried(self, values: np.ndarray) -> np.ndarray:
        return values if self.still is None else carry_values(values, self.still)

    def refined(self, prices: Prices) -> BlockFindings:
        owner, _, evidence, pes = (flat.reshape(self.pairing.shape) for flat in self.claims)
        (shifts, owner), evidence = _owning_shifts(self.shifts, owner), evidence.copy()
        refine(self.pairing, shifts, owner, evidence, prices, self.still)
        if self.still is not None:
            shifts = carry_shifts(self.pairing, shifts, self.still, prices.face, owner, evidence)
        between_items = _between_items(self.pairing, shifts, self.origin)
        return BlockFindings(self.corner, between_items, owner, evidence, self._carried(pes), self.remaining)

    def without_regions(self) -> BlockFindings:
        """For when only what remains of each cell is of use."""
        owner, _, evidence, pes = (flat.reshape(self.pairing.shape) for flat in self.claims)
        no_shifts = np.zeros((0, 5), np.int64)
        return BlockFindings(self.corner, no_shifts, np.full_like(owner, NOBODY), evidence, pes, self.remaining)


def search_block(block: Block, shards: Sequence[Shard], model: Model, terms: Terms) -> Grown:
    cells = block.cells[block.area]
    if block.ignored is None:
        null_bits, components = block.null or model.null.evaluate(cells)
    else:
        counted = ~block.left_out
        null_bits, components = np.full(counted.shape, IGNORED), np.zeros(counted.shape, np.uint8)
        null_bits[counted], components[counted] = model.null.evaluate(cells[counted])
    still, true_bits = None if block.still is None else block.still[block.area[1:]], null_bits
    if still is not None:
        null_bits = np.concatenate([null_bits[:PERIOD], np.where(still, IGNORED, null_bits[PERIOD:])])
    pairing = pair(cells, null_bits, model.match_bits, shards)
    origin = np.add(block.corner, (block.start, 0, 0))
    forbidden = forbidden_shifts(pairing.segments, origin, terms.exclusion)
    claims = Claims.none(null_bits.size)
    # Where a typical match is no better than the null model, a cell still needs a region: there may be a copy.
    surplus = np.maximum(null_bits - model.typical_bits[components], np.float32(0.5) * (null_bits > IGNORED)).ravel()
    shifts = np.zeros((0, 4), np.int32)

    def grow(seeds: np.ndarray, candidates: np.ndarray) -> None:
        nonlocal shifts
        first, shifts = len(shifts), np.concatenate([shifts, candidates])
        grow_regions(pairing, seeds, shifts, first, terms.shift_bits, claims)

    effort = np.zeros(null_bits.size, np.uint16)
    # What moves is hardest to explain, so it keeps more than its share of the seeds.
    budget = 1 if still is None else min(1, 2 * np.count_nonzero(null_bits > IGNORED) / null_bits.size)
    for round_ in (one._replace(share=one.share * budget) if one.share < 1 else one for one in terms.rounds):
        seeds = _choose_seeds(surplus - claims.share, effort, pairing.shape, round_)
        keys = model.keys.keys(block.cells, seeds + block.corner)
        found = nearest_entries(shards, keys, seeds, forbidden, round_)
        rank, seed = np.nonzero(found.distances.T != NOT_FOUND)  # every seed's best before any runner-up
        candidates = found.entries[seed, rank]
        candidates[:, 1:] -= seeds[seed]
        grow(seeds[seed], candidates)
        better = np.empty((len(seeds), 4), np.int32)
        nearby_shifts(pairing, seeds, shifts, forbidden, claims, better)
        improved = better[:, 0] != NOBODY
        grow(seeds[improved], better[improved])
    return Grown(block.corner, origin, pairing._replace(null_bits=true_bits.flatten()), shifts, claims, still)


def nearest_entries(
    shards: Sequence[Shard], keys: np.ndarray, places: np.ndarray, forbidden: np.ndarray, round_: Round
) -> Neighbours:
    """Look keys up in every shard. Segments are numbered through all the shards."""
    found, first_segment = Neighbours.none(len(keys), round_.candidates), 0
    for shard in shards:
        look_up(shard.tree, first_segment, keys, places, forbidden, round_.leaves, found)
        first_segment += len(shard.segments)
    return found


def forbidden_shifts(segments: np.ndarray, origin: np.ndarray, exclusion: Exclusion | None) -> np.ndarray:
    """An exclusion as a box of shifts for each segment, for a block whose corner is `origin` in its item."""
    forbidden = nothing_forbidden(len(segments))
    if exclusion is not None:
        own = segments["item"] == exclusion.item
        standing_still = origin - np.outer(segments["start"][own], (1, 0, 0))
        forbidden[own, :, 0] = standing_still - exclusion.reach + 1
        forbidden[own, :, 1] = standing_still + exclusion.reach
        # A mirror image brings a cell's own neighbourhood anywhere along x.
        forbidden[own & (segments["pose"] != 0), 2] = -ANY, ANY
    return forbidden


def _choose_seeds(need: np.ndarray, effort: np.ndarray, shape: tuple[int, int, int], round_: Round) -> np.ndarray:
    """Places (n, 3) that need more bits than is typical, and have not been looked up this hard."""
    worst = np.full([-(-size // group) for size, group in zip(shape, round_.group, strict=True)], -1, np.int64)
    groups = [np.arange(size, dtype=np.uint32) // group for size, group in zip(shape, round_.group, strict=True)]
    need[effort >= round_.leaves] = 0
    _worst_of_groups(need, groups[0], groups[1], groups[2], worst)
    seeds, budget = worst[worst >= 0], max(1, int(round_.share * worst.size))
    if len(seeds) > budget:
        seeds = seeds[need[seeds] >= np.partition(need[seeds], -budget)[-budget]][:budget]
    effort[seeds] = round_.leaves
    return np.stack(np.unravel_index(seeds, shape), axis=1).astype(np.int32)


@kernel
def _worst_of_groups(need: np.ndarray, of_t: np.ndarray, of_y: np.ndarray, of_x: np.ndarray, worst: np.ndarray) -> None:
    cell, most = np.uint64(0), np.zeros(worst.shape, np.float32)
    for t in of_t:
        for y in of_y:
            for x in of_x:
                if need[cell] > most[t, y, x]:
                    worst[t, y, x], most[t, y, x] = cell, need[cell]
                cell += np.uint64(1)


def _owning_shifts(shifts: np.ndarray, owner: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct shifts that own a cell, and `owner` numbered by them."""
    in_use = np.zeros(len(shifts) + 1, np.bool_)
    in_use[owner] = True
    used = np.flatnonzero(in_use[:-1])
    distinct, numbers = distinct_rows(shifts[used])
    renumbered = np.full(len(shifts) + 1, NOBODY, np.int32)
    renumbered[used] = numbers
    return distinct, renumbered[owner]


def _between_items(pairing: Pairing, shifts: np.ndarray, origin: np.ndarray) -> np.ndarray:
    segments = pairing.segments[shifts[:, 0]]
    moves = shifts[:, 1:] - origin
    moves[:, 0] += segments["start"]
    return np.column_stack([segments["item"], segments["pose"], moves])
