"""The closest reference footage to a box of the query: the one shift with the best total evidence over it."""

from itertools import product
from typing import NamedTuple

import numpy as np

from dask_sbc.composition.features.descriptor import Round
from dask_sbc.composition.growth import Pairing, evidence_under, pair
from dask_sbc.composition.index import NOT_FOUND, nothing_forbidden
from dask_sbc.composition.reference_index import ReferenceIndex
from dask_sbc.composition.search import Block, nearest_entries
from dask_sbc.composition.shard import split_pose
from dask_sbc.jit import kernel

_ROUND = Round((1, 1, 1), 1.0, leaves=8, candidates=4)
_SEEDS, _SAMPLE, _FINALISTS = 256, 2048, 8
_MOVES = np.array(
    [(0, *move) for move in product((0, -1, 1), repeat=3)], np.int32
)  # staying comes first, and wins ties


class Shift(NamedTuple):
    """A displacement (t, y, x) in cells into the reference item of this number, perhaps turned and mirrored."""

    item: int
    mirrored: bool
    move: tuple[int, int, int]
    turn: int = 0


def closest_shift(index: ReferenceIndex, block: Block) -> Shift:
    """The best shift found for the whole of `block.area`, whether or not its evidence is positive.

    The index proposes shifts, a sample of the cells ranks them, and the best few are improved by hill climbing.
    """
    cells, model = block.cells[block.area], index.model
    shards = index.shards_for(block)
    pairing = pair(cells, model.null.evaluate(cells)[0], model.match_bits, shards)
    places = np.ascontiguousarray(np.argwhere(np.ones(pairing.shape, np.bool_)), np.int32)
    sample = np.random.default_rng(0).permutation(places)[:_SAMPLE]
    seeds = sample[:_SEEDS]
    keys = model.keys.keys(block.cells, seeds + block.corner)
    found = nearest_entries(shards, keys, seeds, nothing_forbidden(len(pairing.segments)), _ROUND)
    seed, rank = np.nonzero(found.distances != NOT_FOUND)
    proposed = found.entries[seed, rank]
    proposed[:, 1:] -= seeds[seed]
    in_place = proposed.copy()  # with a fixed camera, the same place at another time is often closest
    in_place[:, 2:] = block.corner[1:]
    shifts = np.unique(_inside(pairing, np.concatenate([proposed, in_place])), axis=0)
    finalists = shifts[np.argsort(-_totals(pairing, shifts, sample), kind="stable")[:_FINALISTS]]
    finalists = np.array([_hill_climb(pairing, shift, sample) for shift in finalists])
    best = _hill_climb(pairing, finalists[_totals(pairing, finalists, places).argmax()], places)
    segment = pairing.segments[best[0]]
    t, y, x = (best[1:] - block.corner + (segment["start"] - block.start, 0, 0)).tolist()
    mirrored, turn = split_pose(int(segment["pose"]))
    return Shift(int(segment["item"]), mirrored, (t, y, x), turn)


def _inside(pairing: Pairing, shifts: np.ndarray) -> np.ndarray:
    """Clip shifts so that as much of the box as possible lies inside their segments."""
    segments = pairing.segments[shifts[:, 0]]
    room = np.column_stack([segments[side] for side in ("depth", "height", "width")]) - pairing.shape
    moves = np.clip(shifts[:, 1:], np.minimum(room, 0), np.maximum(room, 0))
    return np.column_stack([shifts[:, 0], moves]).astype(np.int32)


def _hill_climb(pairing: Pairing, shift: np.ndarray, places: np.ndarray) -> np.ndarray:
    while True:
        around = _inside(pairing, shift + _MOVES)
        if (best := _totals(pairing, around, places).argmax()) == 0:
            return shift
        shift = around[best]


def _totals(pairing: Pairing, shifts: np.ndarray, places: np.ndarray) -> np.ndarray:
    totals = np.zeros(len(shifts))
    _add_evidence(pairing, np.ascontiguousarray(shifts), places, totals)
    return totals


@kernel
def _add_evidence(pairing: Pairing, shifts: np.ndarray, places: np.ndarray, totals: np.ndarray) -> None:
    for shift in range(len(shifts)):
        for i in range(len(places)):
            totals[shift] += evidence_under(pairing, shifts, shift, places[i, 0], places[i, 1], places[i, 2])
