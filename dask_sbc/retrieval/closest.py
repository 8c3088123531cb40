"""The reference footage that is closest to a box of the query: the single shift with most evidence over the box."""

from itertools import product
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.features.descriptor import SearchRound
from dask_sbc.composition.growth import MatchContext, evidence_under, match_context
from dask_sbc.composition.index import NOT_FOUND
from dask_sbc.composition.reference_index import ReferenceIndex
from dask_sbc.composition.search import Block, Exclusion, forbidden_shifts, nearest_entries
from dask_sbc.composition.shard import split_pose
from dask_sbc.jit import kernel

_ROUND = SearchRound((1, 1, 1), 1.0, leaves=8, candidates=4)
_SEEDS, _SAMPLE, _FINALISTS = 256, 2048, 8
_MOVES = np.array([(0, *move) for move in product((0, -1, 1), repeat=3)], np.int32)  # zero comes first, to win ties


class Shift(NamedTuple):
    """A `move` (t, y, x) in cells into reference item `item`, which may be mirrored, and turned by `turn` degrees."""

    item: int
    mirrored: bool
    move: tuple[int, int, int]
    turn: int = 0


def closest_shift(index: ReferenceIndex, block: Block, exclusion: Exclusion | None = None) -> Shift:
    """The best shift found for the whole of `block.area`, whether or not its evidence is positive.

    The index proposes shifts, a sample of the cells ranks them, and the best few are improved by hill climbing.
    """
    cells, model = block.cells[block.area], index.model
    shards = index.shards_for(block, exclusion)
    context = match_context(cells, model.null.evaluate(cells)[0], model.match_bits, shards)
    positions = np.ascontiguousarray(np.argwhere(np.ones(context.shape, np.bool_)), np.int32)
    sample = np.random.default_rng(0).permutation(positions)[:_SAMPLE]
    seeds = sample[:_SEEDS]
    keys = model.keys.keys(block.cells, seeds + block.corner)
    forbidden = forbidden_shifts(context.segments, np.add(block.corner, (block.start, 0, 0)), exclusion)
    found = nearest_entries(shards, keys, seeds, forbidden, _ROUND)
    seed, rank = np.nonzero(found.distances != NOT_FOUND)
    proposed = found.entries[seed, rank]
    proposed[:, 1:] -= seeds[seed]
    in_place = proposed.copy()  # with a fixed camera, the same place at another time is often closest
    in_place[:, 2:] = block.corner[1:]
    shifts = np.unique(_clip_shifts(context, np.concatenate([proposed, in_place])), axis=0)
    finalists = shifts[np.argsort(-_total_evidence(context, shifts, sample), kind="stable")[:_FINALISTS]]
    finalists = np.array([_hill_climb(context, shift, sample) for shift in finalists])
    best = _hill_climb(context, finalists[_total_evidence(context, finalists, positions).argmax()], positions)
    segment = context.segments[best[0]]
    t, y, x = (best[1:] - block.corner + (segment["start"] - block.start, 0, 0)).tolist()
    mirrored, turn = split_pose(int(segment["pose"]))
    return Shift(int(segment["item"]), mirrored, (t, y, x), turn)


def _clip_shifts(context: MatchContext, shifts: np.ndarray) -> np.ndarray:
    """Clip shifts so that as much of the box as possible lies inside their segments."""
    segments = context.segments[shifts[:, 0]]
    slack = np.column_stack([segments[side] for side in ("depth", "height", "width")]) - context.shape
    moves = np.clip(shifts[:, 1:], np.minimum(slack, 0), np.maximum(slack, 0))
    return np.column_stack([shifts[:, 0], moves]).astype(np.int32, order="C")


def _hill_climb(context: MatchContext, shift: np.ndarray, positions: np.ndarray) -> np.ndarray:
    while True:
        around = _clip_shifts(context, shift + _MOVES)
        if (best := _total_evidence(context, around, positions).argmax()) == 0:
            return shift
        shift = around[best]


@kernel
def _total_evidence(context: MatchContext, shifts: np.ndarray, positions: np.ndarray) -> np.ndarray:
    totals = np.zeros(len(shifts))
    for shift in range(len(shifts)):
        for i in range(len(positions)):
            totals[shift] += evidence_under(context, shifts, shift, positions[i, 0], positions[i, 1], positions[i, 2])
    return totals
