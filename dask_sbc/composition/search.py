"""The region search in one block: choose seeds among the cells that are still unexplained, look them up, and grow."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.carrying import carry_regions
from dask_sbc.composition.features.descriptor import SearchRound
from dask_sbc.composition.gather import BlockRegions, distinct_rows
from dask_sbc.composition.growth import (
    UNASSIGNED,
    CellAssignments,
    MatchContext,
    grow_regions,
    match_context,
    nearby_shifts,
)
from dask_sbc.composition.index import NOT_FOUND, Neighbours, look_up, nothing_forbidden
from dask_sbc.composition.model import Model
from dask_sbc.composition.refine import RegionCosts, refine
from dask_sbc.composition.shard import Shard
from dask_sbc.jit import kernel

UNLIMITED = 1 << 24
"""A distance in cells that no shift reaches."""
IGNORED = np.float32(-1e6)
"""The −log2 p0 given to an ignored cell. No match has positive evidence against it."""


class Block(NamedTuple):
    """The part `area` (t, y, x) of a window's `cells`. The window begins at time step `start` of its item.

    No region includes a cell that is `ignored`, a mask (y, x) or (t, y, x) over the window.
    `null` is `NullModel.evaluate` of the block's cells, if that is known already and none is ignored.
    If the area has only the first few time steps, the others must repeat them, and get their regions.
    """

    cells: np.ndarray
    start: int
    area: tuple[slice, slice, slice]
    ignored: np.ndarray | None = None
    null: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def left_out(self) -> np.ndarray:
        """The block's ignored cells."""
        return np.broadcast_to(False if self.ignored is None else self.ignored, self.cells.shape[:3])[self.area]

    @property
    def corner(self) -> tuple[int, int, int]:
        return self.area[0].start, self.area[1].start, self.area[2].start


class Exclusion(NamedTuple):
    """Keeps an item from explaining itself: shifts into `item` must be at least `reach` (t, y, x) along some axis.

    The same holds for the `related` items, such as its copies. Those from the number `first_hidden` on explain nothing.
    """

    item: int
    reach: tuple[int, int, int]
    related: tuple[int, ...] = ()
    first_hidden: int = UNLIMITED

    @classmethod
    def from_item(cls, number: int) -> "Exclusion":
        """Hide the items from this number on, to search a reference as it was before they were added."""
        return cls(-1, (UNLIMITED, UNLIMITED, UNLIMITED), first_hidden=number)


class GrownRegions(NamedTuple):
    """The regions of a block before refinement. Its corner is `corner` in its window and `origin` in its item.

    They are carried forward over the window's `steps`, if the block has fewer.
    """

    corner: tuple[int, int, int]
    origin: np.ndarray
    context: MatchContext
    shifts: np.ndarray
    assignments: CellAssignments
    steps: int

    @property
    def remaining(self) -> np.ndarray:
        """The bits that the best region leaves unexplained of each cell (t, y, x)."""
        return self._map(self.context.null_bits - self.assignments.share)

    def _map(self, flat: np.ndarray) -> np.ndarray:
        """Reshape the block's flat values to a new array (t, y, x), repeating its time steps to fill the window."""
        return flat.reshape(self.context.shape)[np.arange(self.steps) % self.context.shape[0]]

    def refined(self, costs: RegionCosts) -> BlockRegions:
        """Refine the regions' outlines under these costs."""
        shifts, owner = _used_shifts(self.shifts, self.assignments.owner)
        searched = self.context.shape[0]
        owner, evidence, pes = map(self._map, (owner, self.assignments.evidence, self.assignments.pes))
        refine(self.context, shifts, owner[:searched], evidence[:searched], costs)
        if searched < self.steps:
            owner[searched:], evidence[searched:] = UNASSIGNED, 0
            shifts = carry_regions(self.context, shifts, costs.face, owner, evidence)
        # From (segment, dt, dy, dx) of the block to (item, pose, dt, dy, dx) between items.
        segments, moves = self.context.segments[shifts[:, 0]], shifts[:, 1:] - self.origin
        moves[:, 0] += segments["start"]
        item_shifts = np.column_stack([segments["item"], segments["pose"], moves])
        return BlockRegions(self.corner, item_shifts, owner, evidence, pes, self.remaining)

    def without_regions(self) -> BlockRegions:
        """Skip refinement and drop the regions, for a caller that needs only `remaining`."""
        pes, no_shifts = self._map(self.assignments.pes), np.zeros((0, 5), np.int64)
        owner = np.full(pes.shape, UNASSIGNED, np.int32)
        return BlockRegions(self.corner, no_shifts, owner, np.zeros_like(pes), pes, self.remaining)


class RegionSearch:
    """The regions of a block as they grow: all `shifts` (n, 4) that were tried, and the cells' `assignments`.

    Each region pays `shift_bits` for its shift, which lies outside the box that is `forbidden` for its segment.
    """

    def __init__(self, context: MatchContext, shift_bits: float, forbidden: np.ndarray) -> None:
        self._context, self._shift_bits, self._forbidden = context, shift_bits, forbidden
        self.shifts, self.assignments = np.zeros((0, 4), np.int32), CellAssignments.none(context.null_bits.size)

    def grow_from_index(
        self, seeds: np.ndarray, keys: np.ndarray, shards: Sequence[Shard], round_: SearchRound
    ) -> None:
        """Grow from seeds (n, 3), under the shifts to their keys' nearest entries."""
        found = nearest_entries(shards, keys, seeds, self._forbidden, round_)
        rank, seed = np.nonzero(found.distances.T != NOT_FOUND)  # every seed's best before any runner-up
        candidates = found.entries[seed, rank]
        candidates[:, 1:] -= seeds[seed]
        self._grow(seeds[seed], candidates)

    def grow_from_nearby(self, seeds: np.ndarray) -> None:
        """Grow from those seeds for which `nearby_shifts` finds a better shift."""
        better = nearby_shifts(self._context, seeds, self.shifts, self._forbidden, self.assignments)
        improved = better[:, 0] != UNASSIGNED
        self._grow(seeds[improved], better[improved])

    def _grow(self, seeds: np.ndarray, candidates: np.ndarray) -> None:
        first, self.shifts = len(self.shifts), np.concatenate([self.shifts, candidates])
        grow_regions(self._context, seeds, self.shifts, first, self._shift_bits, self.assignments)


def search_block(
    block: Block,
    shards: Sequence[Shard],
    model: Model,
    rounds: Sequence[SearchRound],
    shift_bits: float,
    exclusion: Exclusion | None,
) -> GrownRegions:
    """Grow regions over a block in `rounds`, from coarse to fine. Each region pays `shift_bits` for its shift."""
    cells = block.cells[block.area]
    if block.ignored is None:
        null_bits, components = block.null or model.null.evaluate(cells)
    else:
        counted = ~block.left_out
        null_bits, components = np.full(counted.shape, IGNORED), np.zeros(counted.shape, np.uint8)
        null_bits[counted], components[counted] = model.null.evaluate(cells[counted])
    context = match_context(cells, null_bits, model.match_bits, shards)
    origin = np.add(block.corner, (block.start, 0, 0))
    search = RegionSearch(context, shift_bits, forbidden_shifts(context.segments, origin, exclusion))
    # Where a typical match is no better than the null model, a cell still needs a region: there may be a copy.
    surplus = np.maximum(null_bits - model.typical_bits[components], np.float32(0.5) * (null_bits > IGNORED)).ravel()
    effort = np.zeros(null_bits.size, np.uint16)
    for round_ in rounds:
        seeds = _choose_seeds(surplus - search.assignments.share, effort, context.shape, round_)
        search.grow_from_index(seeds, model.keys.keys(block.cells, seeds + block.corner), shards, round_)
        search.grow_from_nearby(seeds)
    return GrownRegions(block.corner, origin, context, search.shifts, search.assignments, len(block.cells))


def nearest_entries(
    shards: Sequence[Shard], keys: np.ndarray, places: np.ndarray, forbidden: np.ndarray, round_: SearchRound
) -> Neighbours:
    """Look keys up in every shard. Segments are numbered through all the shards."""
    found, first_segment = Neighbours.none(len(keys), round_.candidates), 0
    for shard in shards:
        look_up(shard.tree, first_segment, keys, places, forbidden, round_.leaves, found)
        first_segment += len(shard.segments)
    return found


def forbidden_shifts(segments: np.ndarray, origin: np.ndarray, exclusion: Exclusion | None) -> np.ndarray:
    """The box of shifts (segments, 3, 2) that an exclusion forbids, for a block at `origin` in its item."""
    forbidden = nothing_forbidden(len(segments))
    if exclusion is not None:
        own = np.isin(segments["item"], (exclusion.item, *exclusion.related))
        identity = origin - np.outer(segments["start"][own], (1, 0, 0))
        forbidden[own, :, 0] = identity - exclusion.reach + 1
        forbidden[own, :, 1] = identity + exclusion.reach
        # In a mirror image, a cell's own neighbourhood may lie at any shift along x.
        forbidden[own & (segments["pose"] != 0), 2] = -UNLIMITED, UNLIMITED
        forbidden[segments["item"] >= exclusion.first_hidden] = -UNLIMITED, UNLIMITED
    return forbidden


def _choose_seeds(need: np.ndarray, effort: np.ndarray, shape: tuple[int, int, int], round_: SearchRound) -> np.ndarray:
    """Choose the cells (n, 3) with the greatest `need` in bits. `effort` records the leaves searched for each cell."""
    worst = np.full([-(-size // group) for size, group in zip(shape, round_.group, strict=True)], -1, np.int64)
    groups = [np.arange(size, dtype=np.uint32) // group for size, group in zip(shape, round_.group, strict=True)]
    need[effort >= round_.leaves] = 0
    _argmax_of_groups(need, tuple(groups), worst)
    seeds, budget = worst[worst >= 0], max(1, int(round_.share * worst.size))
    if len(seeds) > budget:
        seeds = seeds[need[seeds] >= np.partition(need[seeds], -budget)[-budget]][:budget]
    effort[seeds] = round_.leaves
    return np.stack(np.unravel_index(seeds, shape), axis=1).astype(np.int32)


@kernel
def _argmax_of_groups(need: np.ndarray, groups: tuple[np.ndarray, ...], worst: np.ndarray) -> None:
    """Write to `worst` the cell of each group with the most `need`. `groups` maps each t, y and x to its group."""
    cell, most = np.uint64(0), np.zeros(worst.shape, np.float32)
    for t in groups[0]:
        for y in groups[1]:
            for x in groups[2]:
                if need[cell] > most[t, y, x]:
                    worst[t, y, x], most[t, y, x] = cell, need[cell]
                cell += np.uint64(1)


def _used_shifts(shifts: np.ndarray, owner: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct shifts that some cell is assigned to, and `owner` renumbered to index them."""
    in_use = np.zeros(len(shifts) + 1, np.bool_)
    in_use[owner] = True
    used = np.flatnonzero(in_use[:-1])
    distinct, numbers = distinct_rows(shifts[used])
    renumbered = np.full(len(shifts) + 1, UNASSIGNED, np.int32)
    renumbered[used] = numbers
    return distinct, renumbered[owner]
