"""How a reference is cut up, so that its experience can be gathered in parts and each part judged without itself."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from dask_sbc.detection.experience import Counts, Experience, Stills
from dask_sbc.detection.observation import Cadence

_MAX_FOLDS, _FOLD_SECONDS = 24, 2.0
_PIECE_STEPS = 256
_MAX_STILLS, _VIEW_SAMPLE = 96, 48


class Piece(NamedTuple):
    """Time steps of an item that belong to one fold, and those of them at which a still is kept."""

    item: int
    steps: range
    fold: int
    still_steps: list[int]


class Later(NamedTuple):
    """The items and time steps that were added since the channels were learned. Videos make one further fold."""

    items: int = 0
    steps: int = 0

    def are_few_of(self, total: int) -> bool:
        """Whether they could lie between two of the snapshots from which `total` time steps choose their views."""
        return self.steps * _VIEW_SAMPLE < total


def cut_into_pieces(cadences: Sequence[Cadence], later: int = 0) -> list[Piece]:
    """The items end to end, in folds of about one length. A short item is not cut. The `later` last have one fold."""
    cadences, added = cadences[: len(cadences) - later], cadences[len(cadences) - later :]
    total, fps = sum(cadence.steps for cadence in cadences), cadences[0].fps
    length = max(math.ceil(_FOLD_SECONDS * fps / 2), math.ceil(total / _MAX_FOLDS))
    pieces, done, fold, filled = list[Piece](), 0, 0, 0
    for item, cadence in enumerate(cadences):
        folds = max(1, round(cadence.steps / length))
        for part in range(folds):
            first, end = cadence.steps * part // folds, cadence.steps * (part + 1) // folds
            if filled >= max(1, 2 * length // 3):
                fold, filled = fold + 1, 0
            pieces += _pieces(item, range(first, end), fold, done, total, fps)
            filled += end - first
        done += cadence.steps
    return pieces + [one._replace(item=one.item + len(cadences)) for one in later_pieces(added, fold + 1, total, total)]


def later_pieces(cadences: Sequence[Cadence], fold: int, done: int, learned: int) -> list[Piece]:
    """The pieces of items that follow `done` time steps, of which the lessons were learned from the first `learned`."""
    pieces: list[Piece] = []
    for item, cadence in enumerate(cadences):
        pieces += _pieces(item, range(cadence.steps), fold, done, learned, cadence.fps)
        done += cadence.steps
    return pieces


def _pieces(item: int, steps: range, fold: int, done: int, total: int, fps: float) -> Iterator[Piece]:
    """The item follows `done` time steps. The stills are spread over `total`."""
    every = max(round(_FOLD_SECONDS * fps / 2), math.ceil(total / _MAX_STILLS), 1)
    for start in range(0, len(steps), _PIECE_STEPS):
        some = steps[start : start + _PIECE_STEPS]
        yield Piece(item, some, fold, [step for step in some if (done + step) % every == min(every, total) // 2])


def view_sample(cadences: Sequence[Cadence], items: Sequence[int]) -> list[tuple[int, int]]:
    """(item, snapshot) spread evenly over these items, from which the views are chosen."""
    ends = np.cumsum([cadences[item].snapshots for item in items])
    chosen = np.unique(((np.arange(_VIEW_SAMPLE) + 0.5) * ends[-1] / _VIEW_SAMPLE).astype(np.int64))
    places = np.searchsorted(ends, chosen, side="right")
    return [(items[p], int(n - ends[p] + cadences[items[p]].snapshots)) for p, n in zip(places, chosen, strict=True)]


class Lessons(NamedTuple):
    """The counts and stills of each fold, and the views that they are laid over."""

    snapshots: np.ndarray
    lock: float
    counts: Sequence[Counts]
    stills: Sequence[Stills]

    def experience(self, mirror: bool, without: Sequence[int] = ()) -> Experience:
        kept = [fold for fold in range(len(self.counts)) if fold not in without]
        nothing = Counts(*map(np.zeros_like, self.counts[0]))
        counts = reduce(Counts.plus, (self.counts[fold] for fold in kept), nothing)
        stills = joined([Stills(*(values[:0] for values in self.stills[0])), *(self.stills[fold] for fold in kept)])
        return Experience(self.snapshots, self.lock, counts, stills, mirror)


def joined(stills: Sequence[Stills]) -> Stills:
    return Stills(*map(np.concatenate, zip(*stills, strict=True)))


def folds_beside(piece: Piece, pieces: Sequence[Piece]) -> tuple[int, ...]:
    """The folds that a piece is judged without: its own, and in its item the next ones, which show the same people."""
    return tuple(sorted({one.fold for one in pieces if one.item == piece.item and abs(one.fold - piece.fold) <= 1}))
