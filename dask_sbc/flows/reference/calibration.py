"""Scoring held-out reference material against the rest, on the same graph as `score`."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dask_sbc.cluster.jobs import map_items
from dask_sbc.composition.gather import Composition
from dask_sbc.composition.model import Encoder
from dask_sbc.composition.reference_index import window_edges
from dask_sbc.composition.search import Exclusion
from dask_sbc.detection.calibration import HeldOut, held_out_reach
from dask_sbc.flows.scoring.graph import COMPOSE, Composer, WindowRun, runs_of_windows, spans_of
from dask_sbc.monitoring.run import Run
from dask_sbc.store.contents import Contents, Placed, State
from dask_sbc.store.folder import Folder
from dask_sbc.store.shards import read_cells

MAX_IMAGES = 1000
MAX_SECONDS = 2 * 3600


class StoredCells(NamedTuple):
    """Time steps of a reference's segment, as a query."""

    reference: Folder
    placed: Placed
    start: int
    stop: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.stop - self.start, *self.placed.stretch.shape[1:]

    def cells(self, encoder: Encoder) -> np.ndarray:
        return read_cells(self.reference, self.placed, self.start, self.stop)


def calibrate(run: Run, state: State, contents: Contents, known: Sequence[HeldOut], first_item: int) -> list[HeldOut]:
    """Hold out the items from `first_item` on, and bring the `known` windows of earlier items up to date.

    More reference can only explain more, and the threshold rests on the highest scores. So those are the ones
    scored again, half as many as there are new ones.
    """
    composer = Composer(state, contents.settings, outlines=False)
    placed = [one for one in contents.placed() if not one.stretch.mirrored]
    budget = MAX_SECONDS / contents.settings.step_seconds if contents.settings.temporal else MAX_IMAGES
    added = [one for one in placed if one.stretch.item >= first_item]
    count = min(len(added), math.ceil(len(added) * budget / sum(one.stretch.shape[0] for one in placed)))
    windows = {(w.item, w.start): w for w in known}
    due = {key for i in range(count) for key in _windows(added[i * len(added) // count], contents)}
    due |= set(sorted(windows, key=lambda key: -windows[key].peak)[: math.ceil(len(due) / 2)])

    parts = list(_parts(placed, due, contents, composer))
    run.begin("Calibrating", len(parts))
    failure = f"{state.folder}: calibration failed (lower --size or give workers more memory)"
    for part, peaks in map_items(run.client, COMPOSE, parts, batches=spans_of, blame=lambda _: failure):
        for (start, stop), peak in zip(pairwise(part.edges), peaks, strict=True):
            windows[int(part.name), start] = HeldOut(int(part.name), start, stop - start, peak)
        run.advance()
    return sorted(windows.values())


def _peak(_: int, __: Composition, irregularity: np.ndarray) -> float:
    return float(irregularity.max())


def _edges(placed: Placed, contents: Contents) -> list[int]:
    return [placed.stretch.start + edge for edge in window_edges(placed.stretch.shape[0], contents.settings.block[0])]


def _windows(placed: Placed, contents: Contents) -> list[tuple[int, int]]:
    return [(placed.stretch.item, start) for start in _edges(placed, contents)[:-1]]


def _parts(
    placed: Sequence[Placed], due: set[tuple[int, int]], contents: Contents, composer: Composer
) -> Iterator[WindowRun]:
    settings = contents.settings
    copies = Counter(item.digest for item in contents.items)
    grids = contents.grids()
    for one in placed:
        number, item = one.stretch.item, contents.items[one.stretch.item]
        reach = held_out_reach(grids[number][0], settings.step_seconds, alone=len(grids) == 1)
        if reach is None or copies[item.digest] > 1:  # a copy would explain its twin perfectly
            continue
        skip = {start for key, start in _windows(one, contents) if (key, start) not in due}
        for run in runs_of_windows(_edges(one, contents), skip, composer.work(one.stretch.shape[1:])):
            query = StoredCells(composer.state.folder, one, run[0], run[-1])
            yield WindowRun(
                str(number), query, settings.working_size(item.size), run, composer, _peak, Exclusion(number, reach)
            )
